"""The privacy statement: what a study sends from each site. Sites log it, and reports repeat it.

It describes what the protocol always sends, followed by the disclosures that the task and the
strategy declare. The site policy enforces the same declarations.
"""

from fedrad_common.config.study import Study

_NEVER_SENT = "No scan, mask, identifier or file name is sent."
_SITE_METADATA = (
    "Sent on joining: the numbers of patients and cases, and the device's name and memory."
)
_PER_SITE_SCORES = (
    "The server can read a single site's scores only if they cover at least that site's "
    "`min_patients`."
)
_STATISTICS = (
    "Sent once, for intervals and tests: the test scores by subgroup, sums of their squares and "
    "cubes, and histograms of the differences between methods. Small subgroups are withheld."
)
_DP_UNITS = {
    "patient": "each training patient, with all of that patient's scans",
    "site": "each site's training data as a whole, by noise on its whole update",
}


def describe_training_disclosures(study: Study, *, masked: bool) -> list[str]:
    """Return the statement for a training run, one paragraph per item.

    `masked` says whether the run uses secure aggregation. For a run of an older release, it can
    differ from `study.is_masked`.
    """
    masking_note = ", masked so that only the total of the sites can be read" if masked else ""
    loss_note = "" if study.privacy.dp else "the training loss, and "
    lines = [
        _NEVER_SENT,
        _SITE_METADATA,
        "Sent once, for planning: histograms of the sizes, label positions and intensities of the "
        f"{study.planning_split_name} scans{masking_note}.",
        _describe_model_update(study, masked=masked),
        f"Sent each round and at the end: {loss_note}sums of validation and test scores. "
        f"{_PER_SITE_SCORES}",
        *(disclosure.description for disclosure in study.disclosures),
        _STATISTICS,
    ]
    if study.validation_only:
        lines.append(f"The final model is also sent to: {', '.join(study.validation_only)}.")
    return lines + describe_dp_guarantee(study)


def describe_evaluation_disclosures(study: Study) -> list[str]:
    """Return the statement for an evaluation of finished models, one paragraph per item."""
    return [
        _NEVER_SENT,
        "Nothing is trained. Only patients who were used neither to train nor to select a model "
        "are tested.",
        _SITE_METADATA,
        f"Sent once: sums of each model's scores. {_PER_SITE_SCORES}",
        *(item.description for item in study.disclosures if item.applies_to_evaluation),
        _STATISTICS,
    ]


def describe_dp_guarantee(study: Study) -> list[str]:
    """Return what the study's epsilon covers and excludes, or that the study has no DP."""
    dp = study.privacy.dp
    if not dp:
        return [
            "There is no differential privacy: a model can reveal something about the patients "
            "that it was trained on."
        ]
    return [
        f"Differential privacy with epsilon {dp.epsilon:g} and delta {dp.delta:g}, over all rounds "
        f"together, protects {_DP_UNITS[dp.unit]}. It covers every update and every model made "
        "from them, and needs no trust in the server or in other sites.",
        "Epsilon does not cover the number of patients, how long a round takes, or the validation "
        "and test patients, whose scores and planning histograms are sent without noise.",
    ]


def _describe_model_update(study: Study, *, masked: bool) -> str:
    if not study.strategy_entry.sends_model:
        return "No model is sent: each site keeps its own."
    if masked:
        return (
            "Sent each round: the model update, masked so that the server can read only the sum "
            "over three or more sites."
        )
    return "Sent each round: the model update, NOT masked. The server can read each site's update."

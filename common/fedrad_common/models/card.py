"""`MODEL_CARD.md`: the purpose, scores and limitations of a model."""

import re
from typing import TYPE_CHECKING

from fedrad_common.errors import format_count
from fedrad_common.privacy.statement import describe_dp_guarantee
from fedrad_common.reporting.formatting import format_score, get_detail_rows, get_summary_columns

if TYPE_CHECKING:
    from fedrad_common.models.directory import Model, ModelDescription


def render_model_card(model: Model) -> str:
    """Return the model card as Markdown."""
    description = model.description
    study, plan = description.study, description.plan
    definition, sites = study.task_definition, study.sites or []
    inputs = f"{plan.modality} scans with {format_count(plan.scan_channels, 'channel')}"
    if study.series:
        inputs += f" ({', '.join(study.series)})"
    weight_count = sum(array.size for array in model.weights.values())
    site_list = f"{format_count(len(sites), 'site')}: {', '.join(sites)}"
    properties = {
        "Output": definition.describe_output(study),
        "Input": inputs,
        "Network": plan.describe(study),
        "Weights": f"{weight_count:,}, of round {description.round}",
        "Trained by": f"{study.strategy.name}, at {site_list}",
        "Created by": f"fedrad {description.fedrad}",
    }
    limitations = list(definition.limitations)
    if model.classifier:
        limitations.append("Its classifier was fitted at one site, for that site's patients.")
    lines = [
        f"# {_escape_markdown(study.name)}",
        "",
        "Research use only. This is not a medical device, and not for diagnosis or treatment.",
        "",
        *(f"- **{title}:** {_escape_markdown(value)}" for title, value in properties.items()),
        "",
        "## Scores",
        "",
        *_format_score_table(description),
        "",
        "## Limits",
        "",
        "- It was trained only on these sites' scanners and patients, and does not detect others.",
        "  Test it on your own labelled scans first: `fedrad evaluate MODEL DATA --out scores`.",
        *(f"- {line}" for line in (*limitations, *describe_dp_guarantee(study))),
        "",
        "## Use",
        "",
        "`fedrad predict MODEL SCANS --out predictions`. `model.json` has the study and the plan.",
    ]
    return "\n".join(lines) + "\n"


def _format_score_table(description: ModelDescription) -> list[str]:
    rows = {}
    if description.test:
        rows[f"Test ({format_count(description.test['cases'], 'case')})"] = description.test
        for name, scores in get_detail_rows(description.test).items():
            rows[f"Test, {name}"] = scores
    if description.validation:
        case_count = format_count(description.validation["cases"], "case")
        rows[f"Validation, which selected the round ({case_count})"] = description.validation
    if not rows:
        return ["No score covers enough patients to be given here. See the study's report."]
    columns = get_summary_columns(description.study)
    lines = [f"| | {' | '.join(columns.values())} |", "|---" * (len(columns) + 1) + "|"]
    for title, scores in rows.items():
        cells = [_escape_markdown(title), *(format_score(scores, name) for name in columns)]
        lines.append(f"| {' | '.join(cells)} |")
    return [*lines, "", "The study's `report.html` has intervals, sites and subgroups."]


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|#!&~$]", r"\\\g<0>", " ".join(text.split()))

"""Admission of a run at a site: its versions must match, and it must be approved and allowed."""

from collections.abc import Iterable

from fedrad_client.privacy.policy import Policy, PolicyViolation
from fedrad_client.privacy.rejection import RequestRejectedError
from fedrad_client.site.state import SiteState
from fedrad_common.config.study import Study
from fedrad_common.errors import ValidationIssue, ValidationIssuesError
from fedrad_common.privacy.statement import (
    describe_evaluation_disclosures,
    describe_training_disclosures,
)
from fedrad_common.protocol.messages import RejectionCode, RunSpec


def admit_run(state: SiteState, run_spec: RunSpec) -> str:
    """Check a run before any scan is read, and return the statement of what it will send.

    Raises `RequestRejectedError` for other versions, a missing approval or a policy violation.
    """
    study = run_spec.study
    if run_spec.versions != study.entry_versions:
        raise RequestRejectedError(
            RejectionCode.INCOMPATIBLE,
            f"The server has the versions {run_spec.versions}, and this site has "
            f"{study.entry_versions}. Install the same fedrad and plug-ins as the server.",
        )
    statement = _build_statement(run_spec)
    if not state.claim_approval(study.name):
        raise RequestRejectedError(
            RejectionCode.NOT_APPROVED,
            f"{statement}\nThis site was not invited to it. To take part, run: "
            f"fedrad client approve --state '{state.directory}' '{study.name}'",
        )
    try:
        enforce_policy(state, run_spec)
    except RequestRejectedError as error:
        raise RequestRejectedError(error.code, f"{statement}\n{error}") from None
    return statement


def enforce_policy(
    state: SiteState, run_spec: RunSpec, training_patients: int | None = None
) -> Policy:
    """Load and return the site's policy. Raises `RequestRejectedError` if the run violates it."""
    policy = state.load_settings().policy
    study = run_spec.study
    if run_spec.evaluation:
        studies = [study, *(model.study for model in run_spec.evaluation.models.values())]
        violations = {
            violation for each in studies for violation in policy.find_evaluation_violations(each)
        }
        issues = _convert_to_issues(violations)
    elif state.is_validation_only:
        raise RequestRejectedError(
            RejectionCode.POLICY,
            f"This site was invited for validation only, and '{study.name}' requests training. "
            "To train, it needs an invitation without `--validation-only`.",
        )
    else:
        issues = list_policy_issues(policy, study, training_patients)
    if issues:
        subject = f"Under {state.settings_file}, the study '{study.name}'"
        details = str(ValidationIssuesError(subject, issues))
        raise RequestRejectedError(RejectionCode.POLICY, details)
    return policy


def list_policy_issues(
    policy: Policy, study: Study, training_patients: int | None
) -> list[ValidationIssue]:
    """Return one issue, with its remedy, for each violation of `policy` by training `study`."""
    return _convert_to_issues(policy.find_violations(study, training_patients))


def _build_statement(run_spec: RunSpec) -> str:
    study = run_spec.study
    if run_spec.evaluation:
        purpose = "tests finished models"
        lines = describe_evaluation_disclosures(study)
    else:
        purpose = "trains a model"
        lines = describe_training_disclosures(study, masked=study.is_masked)
    sites = ", ".join(study.sites or ())
    heading = f"The study '{study.name}' {purpose} for {study.task} with: {sites}."
    return "\n  - ".join([heading, *lines])


def _convert_to_issues(violations: Iterable[PolicyViolation]) -> list[ValidationIssue]:
    return [ValidationIssue("policy", each.reason, each.remedy) for each in violations]

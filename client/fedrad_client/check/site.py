"""The complete check of a site: its data, its policy, its device and its connection."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fedrad_client.check.connection import check_connection
from fedrad_client.check.contact_sheet import write_contact_sheets
from fedrad_client.check.data import CaseInspection, DataSummary, inspect_case, summarize_cases
from fedrad_client.check.training import TrialStepResult, run_trial_step
from fedrad_client.data.cases import Case, map_cases
from fedrad_client.data.consistency import find_inconsistencies
from fedrad_client.data.splits import SplitAssignment, get_splits_path
from fedrad_client.data.subgroups import find_subgroup_issues
from fedrad_client.privacy.identity import Identity
from fedrad_client.privacy.policy import Policy
from fedrad_client.settings import load_source_options
from fedrad_client.site.admission import list_policy_issues
from fedrad_client.site.capacity import count_usable_threads
from fedrad_client.site.state import SiteState
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.tasks.base import create_task
from fedrad_client.training.device import Device
from fedrad_common.config.study import Study
from fedrad_common.data_spec import ANY_DATA
from fedrad_common.errors import UserError, ValidationIssue
from fedrad_common.transport.invitation import Invitation


@dataclass
class SiteCheckResult:
    """The result of `check_site`. The field names are the keys of `client check --json`."""

    data: DataSummary
    findings: list[ValidationIssue]  # each one would stop the site
    notes: list[str]
    passed_over: list[str]  # skipped files and series
    contact_sheets: list[Path] = field(default_factory=list)
    server: str | None = None  # the server's address, if it would accept the site
    training: TrialStepResult | None = None


def check_site(
    data: Path, *, study: Study | None, invite: Path | None, state: Path | None, device: str
) -> SiteCheckResult:
    """Find every problem that would stop a site, and write contact sheets of its cases.

    Without `study`, every series and structure is read, masks are optional, and the policy and
    `device` are not checked. Without `invite`, the connection is not checked. Raises `UserError`
    for an invalid invitation, state directory or `site.yaml`.
    """
    invitation = Invitation.load(invite) if invite else None
    site_state = SiteState(state) if state else None
    policy = Policy()
    if site_state:
        site_state.check_outside_data(data)
        site_state.create_directory()
        policy = site_state.load_settings().policy

    source = DirectorySource(data, load_source_options(study, state))
    listing = source.list_cases(study.data_spec if study else ANY_DATA)
    cases = listing.cases
    task = create_task(study, Device.from_name("cpu")) if study else None  # only reads cases
    inspections, read_issues = map_cases(
        "Checking", cases, lambda case: inspect_case(case, task), count_usable_threads()
    )
    identities = {case_id: inspection.identity for case_id, inspection in inspections.items()}
    result = SiteCheckResult(
        data=summarize_cases(cases, inspections),
        findings=listing.issues + read_issues + find_inconsistencies(cases, identities),
        notes=[
            f"case {case_id}: {note}"
            for case_id, inspection in inspections.items()
            for note in inspection.notes
        ],
        passed_over=listing.skipped,
    )
    if inspections:
        # The sheets show patients, and either directory is accessible only to this user.
        output_directory = state or Path(tempfile.mkdtemp(prefix="fedrad-check-"))
        tiles = {case_id: inspection.tile for case_id, inspection in inspections.items()}
        result.contact_sheets = write_contact_sheets(output_directory, tiles)

    if study:
        result.findings += find_subgroup_issues(cases, study)
        result.findings += _check_splits_and_policy(cases, study, site_state, policy)
        result.notes += _describe_missing_labels(study, inspections)
        try:
            result.training = _check_device(study, cases, inspections, device)
        except (UserError, torch.OutOfMemoryError) as error:
            cause, _, remedy = str(error).partition(". ")
            result.findings.append(ValidationIssue("training", cause, remedy))

    if invitation:
        identity = None
        if site_state:
            identity = Identity.load_or_create(invitation, site_state.identity_file)
        issue = check_connection(invitation, identity)
        if issue:
            result.findings.append(issue)
        else:
            result.server = invitation.address
    return result


def _check_splits_and_policy(
    cases: list[Case], study: Study, site_state: SiteState | None, policy: Policy
) -> list[ValidationIssue]:
    """Assign the splits without storing them, and check the policy for that training split."""
    splits = SplitAssignment()
    if site_state:
        path = get_splits_path(site_state.get_splits_file(study.name), study.split)
        splits = SplitAssignment.load_or_default(path)
    split_issues = splits.add_patients(cases, study.split, study.seed)
    patients = {case.patient_key for case in cases}
    training_patients = sum(splits.patients[patient] == "train" for patient in patients)
    return split_issues + list_policy_issues(policy, study, training_patients)


def _describe_missing_labels(study: Study, inspections: dict[str, CaseInspection]) -> list[str]:
    """Name each label of the study that the task reads, and that no case has."""
    read_names = {name for inspection in inspections.values() for name in inspection.tile.names}
    found_names = {name for inspection in inspections.values() for name in inspection.volumes_ml}
    missing_names = read_names - found_names
    return [f"no case here has {name}" for name in study.label_names if name in missing_names]


def _check_device(
    study: Study, cases: list[Case], inspections: dict[str, CaseInspection], device_name: str
) -> TrialStepResult | None:
    """Run a trial step on the case with the most labels. Returns None if no case is annotated."""
    device = Device.from_name(device_name, mixed_precision=study.training.mixed_precision)
    annotated_cases = [
        case
        for case in cases
        if case.id in inspections and (inspections[case.id].volumes_ml or case.target is not None)
    ]
    if not annotated_cases:
        return None
    case = max(annotated_cases, key=lambda case: len(inspections[case.id].volumes_ml))
    return run_trial_step(study, case, device)

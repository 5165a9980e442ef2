"""Task-specific study keys, disclosures and imports."""

import subprocess
import sys

import pytest

from fedrad import Study, UserError
from fedrad_common.errors import ValidationIssuesError
from fedrad_common.registry import TaskEntry
from fedrad_common.tasks.nodule.triage import get_triage_settings
from tests.support import lesions, nodules, scans


def test_task_options_keep_their_yaml_path(tmp_path):
    nodules.create_study(Triage={"Missed Cancers": "0.1"}).save(tmp_path / "study.yaml")
    study = Study.load(tmp_path / "study.yaml", {"triage.confidence": 0.8})
    received = Study.model_validate_json(study.model_dump_json())
    settings = get_triage_settings(received)
    assert (settings.missed_cancers, settings.confidence) == (0.1, 0.8)
    assert received == study


def test_option_issues_are_reported_with_the_other_issues():
    with pytest.raises(ValidationIssuesError) as error_info:
        nodules.create_study(rounds=0, triag={}, confidence=0.8, triage={"refer_risk": 2})
    remedies = {issue.location: issue.remedy for issue in error_info.value.issues}
    assert remedies.keys() == {"rounds", "triag", "confidence", "triage.refer_risk"}
    assert "'triage'" in remedies["triag"] and "'triage:'" in remedies["confidence"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"triage": {"confidence": 0.8}}, "triage: there is no such key"),
        ({"target": "recurrence"}, "target: the task 'segmentation' does not use it"),
        ({"training": {"image_size": 32}}, "training.image_size: the task 'segmentation'"),
    ],
)
def test_keys_of_other_tasks_are_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        scans.create_study(**settings)


@pytest.mark.parametrize(
    ("strategy", "expected_keys"),
    [
        ("fedavg", set()),
        ("pfedfsl", {"allow_single_models"}),
        ("rflm", {"allow_single_models", "allow_generated_images"}),
        ({"name": "rflm", "gan": False}, {"allow_single_models"}),
    ],
)
def test_disclosures_name_the_required_policy_keys(strategy, expected_keys):
    study = lesions.create_study(strategy=strategy)
    assert {item.policy_key for item in study.disclosures} - {None} == expected_keys
    assert study.releases_images == ("allow_generated_images" in expected_keys)


def test_loading_definitions_imports_neither_torch_nor_scipy():
    script = (
        "import sys; from fedrad_common.registry import TaskEntry, list_entries\n"
        "for entry in list_entries(TaskEntry): entry.load_definition()\n"
        "print(*{'torch', 'scipy'} & sys.modules.keys(), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == ""


def test_task_entry_of_release_0_4_is_rejected_with_the_upgrade_step():
    with pytest.raises(UserError, match=r"'old'.*TaskEntry\(definition=\.\.\.\)"):
        TaskEntry(name="old", site="a:Task", planner="a:plan", summarise="a:sum", score="dice")

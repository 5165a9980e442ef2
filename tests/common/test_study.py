from importlib.resources import files

import pytest

from fedrad import Study, UserError
from fedrad_client.settings import SiteSettings
from fedrad_common.errors import ValidationIssuesError
from tests.support import scans


@pytest.fixture
def load_study(tmp_path):
    def load_study(text, **overrides):
        (tmp_path / "study.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Study.load(tmp_path / "study.yaml", overrides)

    return load_study


@pytest.mark.parametrize(
    "text",
    [
        scans.STUDY_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        scans.STUDY_TEXT.encode("utf-16"),
        "Name: tiny\nTASK: Segmentation\nmodality: mri\nlabels: {2: tail, '1': head}\nrounds:\n",
        scans.STUDY_TEXT.replace("{", "{0: Background, ") + "strategy: FedAvg\n",
    ],
)
def test_spelling_variants_give_the_same_study(load_study, text):
    assert load_study(text) == scans.create_study()
    assert load_study(text).label_names == ["head", "tail"]


def test_all_issues_are_reported_together_with_remedies(load_study):
    invalid_keys = "round: 3\nbatch_size: 2\nnetwork: unt\nstrategy: {name: fedprox, mue: 1}\n"
    with pytest.raises(ValidationIssuesError) as error_info:
        load_study(scans.STUDY_TEXT + invalid_keys + "split: {test: 10, valdation: 0.2}\n")
    remedies = {issue.location: issue.remedy for issue in error_info.value.issues}
    assert remedies.keys() == {
        "round",
        "batch_size",
        "network",
        "strategy.mue",
        "split.test",
        "split.valdation",
    }
    assert "'rounds'" in remedies["round"]
    assert "'training:'" in remedies["batch_size"]
    assert "'unet'" in remedies["network"]
    assert "'mu'" in remedies["strategy.mue"]
    assert "'validation'" in remedies["split.valdation"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (scans.STUDY_TEXT + "name: other\n", "line 5: 'name' is given twice"),
        (scans.STUDY_TEXT + "Name: other\n", "given twice"),
        (scans.STUDY_TEXT.replace("1: head", "1:head"), "space after each colon"),
        (scans.STUDY_TEXT.replace("tail", "Head"), "unique name"),
        (scans.STUDY_TEXT.replace("tiny", "../tiny"), "letters, digits"),
        (scans.STUDY_TEXT + "loss: {part_weights: {taill: 2}}", "Did you mean 'tail'"),
        (scans.STUDY_TEXT + "preprocessing: {window: [400, 40]}", r"\[low, high\]"),
        (scans.STUDY_TEXT + "privacy: {epsilon: 8}", "Put it under 'dp:'"),
        ("name: tiny\n\ttask: segmentation\n", "line 2"),
        ("", "task: it is missing"),
        ("name: a\ntask: segmentation", "labels: it is missing"),
        ("- a list", "not a YAML mapping"),
        ("a: " + "[" * 5000, "too deeply nested"),
        ("a: &a [*a]", "too deeply nested"),
        (b"name: caf\xe9", "UTF-8"),
    ],
    ids=range(15),
)
def test_invalid_study_is_rejected_with_its_cause(load_study, text, message):
    with pytest.raises(UserError, match=message):
        load_study(text)


def test_alias_expansion_is_limited(load_study):
    lines = ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 60))]
    with pytest.raises(UserError, match="too large"):
        load_study("\n".join(lines))


def test_overrides_set_nested_keys(load_study):
    overrides = {"strategy.mu": "1e-1", "training.batch_size": 3}
    study = load_study(scans.STUDY_TEXT + "strategy: fedprox", **overrides)
    assert (study.strategy.options, study.training.batch_size) == ({"mu": 0.1}, 3)


@pytest.mark.parametrize(
    "template", [*(files("fedrad") / "templates").iterdir()], ids=lambda t: t.name
)
def test_template_round_trips(template, tmp_path):
    study = Study.load(template)
    study.save(tmp_path / "saved.yaml")
    assert Study.load(tmp_path / "saved.yaml") == study


def test_case_ids_in_site_settings_stay_strings(tmp_path):
    (tmp_path / "site.yaml").write_text("studies: {Tiny: {exclude: [007, 1.10, 2024-01-02]}}")
    assert SiteSettings.load(tmp_path / "site.yaml").get_study_settings("tiny").exclude == [
        "007",
        "1.10",
        "2024-01-02",
    ]

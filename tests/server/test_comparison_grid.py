"""A comparison's parameter grid, folds, subgroups and Dirichlet skew."""

from collections import Counter
from types import SimpleNamespace

import pytest

from fedrad import UserError
from fedrad.cli.comparison_options import parse_vary_options
from fedrad_client.data.cases import Case
from fedrad_client.data.dirichlet import redistribute_training_patients
from fedrad_client.data.splits import assign_splits
from fedrad_client.data.subgroups import find_subgroup_issues, get_subgroups
from fedrad_client.privacy.policy import Policy
from fedrad_common.config.sections import SplitSettings
from fedrad_common.data_spec import BinaryLabel
from fedrad_server.workflows.comparison.grid import ParameterGrid, list_method_pairs
from tests.support import scans


def expand_methods(*vary_options, study=None, **options):
    grid = ParameterGrid(parse_vary_options(list(vary_options)), **options)
    return {method.name: method for method in grid.expand_methods(study or scans.create_study())}


def test_every_combination_is_run_in_every_fold_and_repeat():
    methods = expand_methods(
        "network.width=4,8", "Network=unet, attention-unet", folds=3, repeats=2
    )
    assert len(methods) == 4
    studies = methods["network.width=8, attention-unet"].studies
    assert {(s.network.name, s.network.options["width"]) for s in studies} == {
        ("attention-unet", 8)
    }
    assert [(s.seed, s.split.fold) for s in studies] == [(s, f) for s in (0, 1) for f in (1, 2, 3)]


def test_dp_can_be_disabled_and_reselecting_a_strategy_keeps_its_options():
    study = scans.create_study(
        strategy={"name": "fedprox", "mu": 0.3}, privacy={"dp": {"epsilon": 2}}
    )
    methods = expand_methods(
        "epsilon=None,8", "strategy=FedProx,{name: fedprox, mu: 1}", study=study
    )
    actual = [
        (s.privacy.dp and s.privacy.dp.epsilon, s.strategy.options["mu"])
        for (s,) in (m.studies for m in methods.values())
    ]
    assert actual == [(None, 0.3), (None, 1), (8, 0.3), (8, 1)]


def test_the_options_that_a_report_prints_give_the_same_grid():
    grid = ParameterGrid(
        {
            "training.patch_size": [[16, 16, 16]],
            "strategy": ["local", {"name": "fedprox", "mu": 0.5}],
        }
    )
    parsed_grid = ParameterGrid(
        parse_vary_options([option.removeprefix("--vary=") for option in grid.to_cli_options()])
    )
    assert parsed_grid.expand_methods(scans.create_study()) == grid.expand_methods(
        scans.create_study()
    )


@pytest.mark.parametrize(
    ("vary_options", "options", "message"),
    [
        (["strategy=fedavg,fedprx"], {}, "The method 'fedprx'.*Did you mean 'fedprox'"),
        (["strategy=fedavg,fedprox", "strategy.mu=1"], {}, "no such key"),
        (["split.test=0.1,0.2"], {}, "same patients"),
        (["rounds=2,2"], {}, "given twice"),
        (["rounds=1,2"], {"folds": 1}, "2 to 20 folds"),
        (["rounds=1,2"], {"repeats": 10**9}, "Divide it"),
        ([], {"named": {"small": "width 4"}}, "its changes to the study"),
    ],
)
def test_an_invalid_grid_is_rejected_before_any_run(vary_options, options, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        expand_methods(*vary_options, **options)


def test_each_method_is_paired_with_the_first_and_the_baselines():
    methods = expand_methods("network=unet,dynunet", "strategy=fedavg,fedprox,local")
    pairs = list_method_pairs(list(methods.values()))
    strategy_pairs = [("fedprox", "fedavg"), ("fedavg", "local"), ("fedprox", "local")]
    expected = [(f"{n}, {a}", f"{n}, {b}") for n in ("unet", "dynunet") for a, b in strategy_pairs]
    expected += [(f"dynunet, {s}", f"unet, {s}") for s in ("fedavg", "fedprox", "local")]
    assert sorted(pairs) == sorted(expected)
    named = expand_methods(named={"ours": None, "alone": {"strategy": "local"}})
    assert list_method_pairs(list(named.values())) == [("ours", "alone")]


def create_cases(count, **fields):
    return [
        Case(f"c{n}", [], patient_id=f"p{n // 2}", target=BinaryLabel(n // 2 % 4 == 0), **fields)
        for n in range(2 * count)
    ]


def test_folds_test_each_patient_once_even_if_patients_are_added(tmp_path):
    test_counts = Counter()
    for fold, cases in enumerate(
        (create_cases(40), create_cases(40), create_cases(48), create_cases(48)), start=1
    ):
        shares = SplitSettings(folds=4, fold=fold)
        splits, findings = assign_splits(tmp_path / "splits.json", cases, shares, fold, save=True)
        test_patients = {patient for patient, split in splits.patients.items() if split == "test"}
        assert (
            not findings
            and 2 <= len(test_patients & {c.patient_key for c in cases if c.target}) <= 4
        )
        assert Counter(splits.patients.values())["validation"] == round(
            0.2 * (len(cases) / 2 - len(test_patients))
        )
        test_counts.update(test_patients)
    assert max(test_counts.values()) == 1 and test_counts.keys() >= {
        case.patient_key for case in create_cases(40)
    }
    assert not (tmp_path / "splits.json").exists()


def test_folds_require_unassigned_patients_and_no_epsilon_cap(tmp_path):
    study = scans.create_study(split={"folds": 2, "fold": 1}, privacy={"dp": {"epsilon": 1}})
    _, (finding,) = assign_splits(
        tmp_path / "s.json", create_cases(8, split="train"), study.split, 0, save=True
    )
    assert "none for the folds" in finding.cause
    assert [need.key for need in Policy(max_epsilon=5).find_violations(study)] == ["max_epsilon"]


def test_subgroup_values_are_parsed_in_common_notations():
    study = scans.create_study(
        subgroups={"Sex": ["female", "male"], "age": [50, 65], "smoker": [True, False]}
    )
    rows = [("F", "49,5", "TRUE"), (" Male", "050Y", "0"), ("n/a", "65", "")]
    cases = [
        Case("c", [], cells=dict(zip(("sex", "age", "smoker"), row, strict=True))) for row in rows
    ]
    assert [list(get_subgroups(case, study).values()) for case in cases] == [
        ["female", "under 50", "yes"],
        ["male", "50 to under 65", "no"],
        ["from 65"],
    ]
    assert not find_subgroup_issues(cases, study)


@pytest.mark.parametrize(
    ("cells", "message"), [({"gender": "F"}, "no column 'sex'"), ({"sex": "2"}, "values such as")]
)
def test_a_missing_or_invalid_subgroup_column_is_reported(cells, message):
    study = scans.create_study(subgroups={"sex": ["F", "M"]})
    (finding,) = find_subgroup_issues([Case("c", [], cells=cells)], study)
    assert message in finding.cause


@pytest.mark.parametrize(("alpha", "is_even"), [(0.05, False), (1000, True)])
def test_all_cases_of_a_training_patient_are_assigned_to_one_site(alpha, is_even):
    assigned = {}
    for site_name in "abc":
        sites = {
            s: SimpleNamespace(cases={"train": create_cases(20)}, profiles=Counter()) for s in "abc"
        }
        redistribute_training_patients(sites, site_name, alpha, seed=0)
        assigned[site_name] = Counter(case.patient_key for case in sites[site_name].cases["train"])
    assert sum(map(len, assigned.values())) == len(sum(assigned.values(), Counter())) == 60
    assert {scans for scan_counts in assigned.values() for scans in scan_counts.values()} == {2}
    assert (max(map(len, assigned.values())) < 24) == is_even

"""End-to-end comparisons and evaluations, in simulation and with deployed sites."""

import csv
import json
import re
import shutil
from collections import defaultdict
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import fedrad
from fedrad_common.metrics.classification import get_risk_bins
from fedrad_common.statistics.results import Statistics
from fedrad_common.transport.address import find_free_port
from fedrad_server.run.directory import RunDirectory
from tests.support import lesions, processes, scans

NAME_WITH_MARKUP = r"=<script>\input{x}&_$"
SMALL_SETTINGS = {
    "network": {"name": "unet", "width": 4},
    "rounds": 2,
    "training": {"samples_per_case": 2},
}


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_site_scores(comparison, method):
    """Return the rows of the sites' local `scores.csv` files, by site and case ID."""
    rows = defaultdict(list)
    for run in comparison.open_runs(next(m for m in comparison.record.methods if m.name == method)):
        for path in comparison.path.glob(
            f"sites/*/studies/*/runs/{run.record.id}/final/results/scores.csv"
        ):
            for row in read_csv_rows(path):
                rows[path.parents[6].name, row["case_id"]].append(row)
    return dict(sorted(rows.items()))


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compare")
    sites = {site: scans.write_site(directory / site, 8, seed) for seed, site in enumerate("abcx")}
    study = scans.create_study(**SMALL_SETTINGS, validation_only="x")
    options = {"methods": {"alone": {"strategy": "local"}, NAME_WITH_MARKUP: None}, "folds": 2}
    return fedrad.compare(study, sites, directory / "out", **options), study, sites, options


def test_pooled_estimates_match_the_sites_local_results(compared):
    comparison, *_ = compared
    dice = {
        method: np.array(
            [
                np.mean([float(row["dice"]) for row in case_rows])
                for case_rows in read_site_scores(comparison, method).values()
            ]
        )
        for method in ("alone", NAME_WITH_MARKUP)
    }
    pooled = comparison.statistics.pooled
    assert pooled.patients == len(dice["alone"]) == 24
    for method, values in dice.items():
        assert pooled.of(method, "dice").value == pytest.approx(values.mean(), abs=1e-6)
    gains = dice[NAME_WITH_MARKUP] - dice["alone"]
    gain = pooled.of(NAME_WITH_MARKUP, "dice", against="alone")
    assert gain.low < gains.mean() < gain.high
    site_gain = comparison.statistics.sites["b"].of(NAME_WITH_MARKUP, "dice", against="alone")
    assert (site_gain.value, site_gain.p) == pytest.approx(
        (gains[8:16].mean(), stats.wilcoxon(gains[8:16]).pvalue), abs=1e-6
    )


def test_a_site_for_validation_only_tests_every_case_and_never_trains(compared):
    comparison, *_ = compared
    external = comparison.open_evaluation(comparison.record.external).load_statistics()
    assert (external.included, external.pooled.patients) == (["x"], 8)
    assert {estimate.method for estimate in external.pooled.figures} == {NAME_WITH_MARKUP}
    assert comparison.statistics.included == ["a", "b", "c"]
    audit = (comparison.path / "sites/x/audit.jsonl").read_text()
    assert {json.loads(line)["kind"] for line in audit.splitlines()}.isdisjoint(
        {"train", "fingerprint"}
    )


def test_names_are_escaped_in_every_format(compared):
    output_directory = compared[0].path
    page = (output_directory / "report.html").read_text()
    assert "<script" not in page and "=&lt;script&gt;" in page and "case-0" not in page
    for title in ("Participating sites", "Gain over local training", "External validation"):
        assert f">{title}</h2>" in page
    rows = read_csv_rows(output_directory / "tables/outlines.csv")
    assert [row["Method"] for row in rows] == ["alone", f"'{NAME_WITH_MARKUP}"]
    assert float(rows[0]["Dice low"]) < float(rows[0]["Dice"]) < float(rows[0]["Dice high"])
    latex = (output_directory / "tables/outlines.tex").read_text()
    assert r"\textbackslash{}input\{x\}\&\_\$" in latex
    assert {
        len(re.findall(r"(?<!\\)&", line)) for line in latex.splitlines() if line.endswith(r"\\")
    } == {6}
    assert (
        NAME_WITH_MARKUP
        in ElementTree.parse(output_directory / "figures/test-dice.svg").getroot().itertext()
    )


def test_a_model_has_a_card_and_a_site_its_own_report(compared, tmp_path):
    comparison, *_ = compared
    run = comparison.open_runs(comparison.record.methods[1])[0]
    assert (
        f"| {run.metrics.test.pooled['dice']:.3f} |"
        in (run.path / "model/MODEL_CARD.md").read_text()
    )
    processes.run_fedrad(
        "client", "results", "--state", comparison.path / "sites/x", "--out", tmp_path
    )
    links = re.findall(r'href="(method[^"]+)"', (tmp_path / "evaluation/report.html").read_text())
    assert len(links) == 2 and "The worst cases" in (tmp_path / "evaluation" / links[0]).read_text()


def test_a_repeated_call_does_no_work_and_a_different_split_is_rejected(compared):
    comparison, study, sites, options = compared
    before = {path: path.read_bytes() for path in comparison.path.glob("sites/*/audit.jsonl")}
    assert (
        fedrad.compare(study, sites, comparison.path, **options).statistics.model_dump()
        == comparison.statistics.model_dump()
    )
    assert before == {path: path.read_bytes() for path in before}
    with pytest.raises(fedrad.UserError, match="differs in: split"):
        fedrad.compare(
            scans.create_study(**SMALL_SETTINGS, validation_only="x", split={"test": 0.5}),
            sites,
            comparison.path,
        )


@pytest.mark.slow
def test_outcomes_get_the_gain_over_the_clinical_columns_and_a_sweep_of_alpha(tmp_path):
    sites = lesions.write_sites(tmp_path, dict.fromkeys("abc", (40, 16)))
    study = lesions.create_study(
        **lesions.SMALL_SETTINGS,
        rounds=2,
        clinical=["t_stage"],
        subgroups={"t_stage": 3},
        split={"test": 0.5},
    )
    comparison = fedrad.compare(study, sites, tmp_path / "out", vary={"alpha": [None, 0.1]})
    even, skewed = (
        comparison.open_runs(method)[0].record.sites for method in comparison.record.methods
    )
    sizes = [[site.patients["train"] for site in metadata.values()] for metadata in (even, skewed)]
    assert sum(sizes[0]) == sum(sizes[1]) and np.ptp(sizes[1]) > np.ptp(sizes[0]) + 5

    rows = [row for (row,) in read_site_scores(comparison, "dirichlet=none").values()]
    truth, risk, clinical = (
        np.array([row[n] for row in rows], float)
        for n in ("truth", "probability", "clinical_probability")
    )
    pooled = comparison.statistics.pooled
    binned_auc = roc_auc_score(truth, get_risk_bins(risk))  # sites send only histograms
    assert pooled.of("dirichlet=none", "auc").value == pytest.approx(binned_auc)
    directions = np.sign(risk - clinical)
    nri = pooled.of("dirichlet=none", "nri", against="clinical columns alone")
    assert nri.value == pytest.approx(
        directions[truth == 1].mean() - directions[truth == 0].mean(), abs=1e-6
    )
    assert pooled.of(
        "dirichlet=0.1", "auc", subgroup="t_stage", group="from 3", against="under 3"
    ).p
    figure_names = {path.stem for path in (tmp_path / "out/figures").iterdir()}
    assert figure_names >= {
        "roc",
        "decision-curve",
        "reliability",
        "auc-by-dirichlet",
        "roc-site-3",
    }


@pytest.mark.slow
def test_a_sweep_of_epsilon_adds_up_in_each_sites_ledger(two_sites, tmp_path):
    study = scans.create_study(**SMALL_SETTINGS | {"rounds": 1, "training": None})
    fedrad.compare(study, two_sites, tmp_path, vary={"epsilon": [None, 1, 4, 8]})
    spent = [
        row["Epsilon of one run"].split()[0]
        for row in read_csv_rows(tmp_path / "tables/privacy.csv")
    ]
    assert [round(float(epsilon)) for epsilon in spent[1:]] == [1, 4, 8]
    assert "By least squares: Dice = " in (tmp_path / "report.html").read_text()
    assert (tmp_path / "figures/dice-by-epsilon.svg").exists()
    budget = processes.run_fedrad("client", "budget", "--state", tmp_path / "sites/north", "--json")
    assert json.loads(budget)["epsilon"] > 8.5


@pytest.mark.slow
def test_real_sites_compare_across_a_crash_and_then_evaluate_the_models(tmp_path, start_command):
    server, output_directory, study = tmp_path / "server", tmp_path / "out", tmp_path / "study.yaml"
    scans.create_study(**SMALL_SETTINGS, split={"test": 0.4}).save(study)
    processes.run_fedrad(
        "server", "init", server, "--host", "127.0.0.1", "--port", find_free_port()
    )
    sites = {}
    for seed, (site, case_count) in enumerate(
        {"a": 15, "b": 15, "c": 15, "small": 5, "x": 6}.items()
    ):
        invite, data = (
            tmp_path / f"{site}.invite",
            scans.write_site(tmp_path / site, case_count, seed, "secret"),
        )
        flags = ["--validation-only"] * (site == "x")
        processes.run_fedrad("server", "invite", server, site, "--out", invite, *flags)
        sites[site] = start_command(
            "client",
            "start",
            "--invite",
            invite,
            "--data",
            data,
            "--state",
            tmp_path / f"state-{site}",
        )

    compare = ("server", "compare", server, study, "--out", output_directory, "--no-dashboard")
    assert "pools the scans" in processes.run_fedrad(
        *compare, "--vary=strategy=fedavg,central", expected_status=2
    )
    first = start_command(*compare, "--vary=strategy=fedavg,fedprox")
    processes.wait_until((output_directory / "runs/fedprox/plan.json").exists, 300)
    first.kill()
    first.wait()
    events = (output_directory / "runs/fedavg/events.jsonl").read_bytes()
    assert "External sites" in processes.run_fedrad(*compare, "--vary=strategy=fedavg,fedprox")
    assert (output_directory / "runs/fedavg/events.jsonl").read_bytes() == events

    statistics = Statistics.load(output_directory / "statistics.json")
    assert (statistics.pooled.patients, list(statistics.sites)) == (20, ["c"])
    assert "too few patients: a, b, small." in (output_directory / "report.html").read_text()
    assert not any(
        b"secret" in path.read_bytes() for path in output_directory.rglob("*") if path.is_file()
    )

    shutil.copytree(output_directory / "runs/fedprox/model", output_directory / "runs/copy")
    evaluation_directory = tmp_path / "again"
    processes.run_fedrad(
        "server",
        "evaluate",
        server,
        output_directory / "runs/fedavg",
        output_directory / "runs/copy",
        "--out",
        evaluation_directory,
    )
    evaluated = Statistics.load(evaluation_directory / "statistics.json").pooled
    for before, after in (("fedavg", "fedavg"), ("fedprox", "copy")):
        expected = statistics.pooled.of(before, "dice")
        assert evaluated.of(after, "dice").value == pytest.approx(expected.value, abs=1e-3)
    assert "On 6 patients at x" in (evaluation_directory / "report.html").read_text()

    processes.run_fedrad(
        "server", "start", server, study, "--out", tmp_path / "run", "--no-dashboard"
    )
    run = RunDirectory(tmp_path / "run")
    assert run.study.validation_only == ["x"] and run.metrics.test.pooled["cases"] == 20
    assert "On 6 patients at x" in (run.path / "report.html").read_text()
    assert all(site.poll() is None for site in sites.values())

"""Calibration, triage and the nodule task's scores."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from fedrad_client.tasks.nodule import morphology
from fedrad_client.tasks.nodule.windows import Region
from fedrad_common.aggregation.sums import add_sums
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.tasks.nodule.calibration import compute_calibration_sums
from fedrad_common.tasks.nodule.metrics import compute_test_sums, suppress_small_subgroups
from fedrad_common.tasks.nodule.triage import ZONES, TriageSettings, assign_zone
from tests.support import nodules

STUDY = nodules.create_study()


def sample_overconfident_risks(rng, count):
    """Return labels, and risks whose log-odds are twice the true ones."""
    log_odds = rng.normal(-0.5, 2.5, count)
    return (rng.random(count) < expit(log_odds)).astype(int), expit(2 * log_odds)


def fit_calibration(truth, raw_risk, patients=None, study=STUDY):
    patients = np.arange(len(truth)) if patients is None else patients
    return study.fit_calibration(
        compute_calibration_sums(truth, raw_risk, 0 * raw_risk, patients, TriageSettings())
    )


def test_calibration_corrects_overconfidence():
    calibration = fit_calibration(*sample_overconfident_risks(np.random.default_rng(0), 4000))
    assert calibration.slope == pytest.approx(0.5, abs=0.05)
    assert calibration.intercept == pytest.approx(0, abs=0.12)


def test_guaranteed_rates_hold_on_new_patients():
    rng = np.random.default_rng(1)
    truth, raw_risk = sample_overconfident_risks(rng, 20_000)
    miss_rates, coverage = [], []
    for _ in range(600):
        calibration = fit_calibration(*sample_overconfident_risks(rng, 200))
        risk = calibration.calibrate_risk(raw_risk)
        miss_rates.append(np.mean(risk[truth == 1] < calibration.accept_below))
        coverage.append(np.mean(np.where(truth, risk, 1 - risk) >= calibration.plausible_from))
    assert np.mean(np.array(miss_rates) <= 0.05) >= 0.9 and np.mean(miss_rates) > 0.01
    assert 0.9 <= np.mean(coverage) < 0.915


@pytest.mark.parametrize(("patients", "is_accepted"), [(44, False), (45, True)])
def test_auto_acceptance_requires_enough_cancer_patients_not_nodules(patients, is_accepted):
    truth = np.repeat([1, 0], 200)
    calibration = fit_calibration(truth, np.where(truth, 0.9, 0.01), np.arange(400) % patients)
    assert (
        ZONES[assign_zone(calibration, 1e-4, 0, True, TriageSettings())] == "auto-accept"
    ) == is_accepted


def test_without_validation_nothing_is_accepted_or_excluded():
    calibration = STUDY.fit_calibration({})
    assert (
        calibration.get_label_set(0.001) == [0, 1]
        and assign_zone(calibration, 0, 0, True, TriageSettings()) == 1
    )


@pytest.mark.parametrize(
    ("risk", "epistemic", "has_mask", "zone"),
    [
        (0.05, 0.01, True, "auto-accept"),
        (0.05, 0.01, False, "review"),
        (0.05, 0.1, True, "review"),
        (0.12, 0.01, True, "review"),
        (0.05, 0.3, True, "priority"),
        (0.8, 0.01, True, "priority"),
    ],
)
def test_zone_follows_risk_uncertainty_and_mask(risk, epistemic, has_mask, zone):
    assert (
        ZONES[
            assign_zone(Calibration(accept_below=0.1), risk, epistemic, has_mask, TriageSettings())
        ]
        == zone
    )


def test_sums_over_sites_give_the_scores_of_the_pooled_nodules():
    rng = np.random.default_rng(2)
    truth, risk = sample_overconfident_risks(rng, 300)
    risk = expit(logit(risk).clip(-9, 9))
    rows = [
        {"truth": y, "probability": p, "epistemic": 0.1, "triage": ZONES[int(3 * p)]}
        for y, p in zip(truth.tolist(), risk.tolist(), strict=True)
    ]
    unlabelled_rows = [{"dice": 0.5, "size": "3 to 6 mm", "probability": 0.9}]
    summary = STUDY.summarize_sums(
        add_sums(
            compute_test_sums(1, site_rows) for site_rows in (rows[:99], rows[99:], unlabelled_rows)
        )
    )
    confidence, is_correct = np.maximum(risk, 1 - risk), (risk >= 0.5) == truth
    bins = np.minimum(confidence * 10 // 1, 9)
    ece = sum(
        np.mean(bins == b) * abs(is_correct[bins == b].mean() - confidence[bins == b].mean())
        for b in set(bins)
    )
    assert summary["ece"] == pytest.approx(ece)
    assert summary["ece_interval"][0] < ece < summary["ece_interval"][1]
    assert summary["auc"] == pytest.approx(roc_auc_score(truth, risk), abs=1e-3)
    assert summary["zones"]["auto-accept"]["positives"] == truth[risk < 1 / 3].sum()
    assert summary["zones"]["priority"]["accuracy"] == pytest.approx(
        is_correct[risk >= 2 / 3].mean()
    )
    assert summary["uncertainty"]["wrong"]["nodules"] == (~is_correct).sum()
    assert (summary["nodules"], summary["outlined"], summary["dice"]) == (301, 1, 0.5)


def test_small_subgroup_and_its_complement_are_suppressed():
    sizes = ["3 to 6 mm"] * 9 + ["6 to 10 mm"] * 6 + ["from 20 mm"]
    patients = [compute_test_sums(1, [{"dice": 0.8, "size": size}] * 5) for size in sizes]
    summary = STUDY.summarize_sums(suppress_small_subgroups(patients, 5))
    assert list(summary["subgroups"]["size"]) == ["3 to 6 mm"] and summary["outlined"] == 80


def test_sums_reveal_no_single_risk_or_uncertainty():
    typical_row = {"truth": 0, "probability": 0.02, "epistemic": 0.01, "triage": "review"}
    outlier_row = typical_row | {"probability": 0.8123, "epistemic": 0.0456}
    patients = [compute_test_sums(1, [row]) for row in [typical_row] * 5 + [outlier_row]]
    summary = STUDY.summarize_sums(suppress_small_subgroups(patients, 5))
    assert list(summary["uncertainty"]) == ["right"]
    assert [reliability_bin["risk"] for reliability_bin in summary["reliability"]] == pytest.approx(
        [0.02, 0.85]
    )


def create_region(is_inside, spacing, wall_from_mm=99):
    positions_mm = (np.moveaxis(np.indices((61, 61, 41)), 0, -1) - (30, 30, 20)) * spacing
    mask, spacing = is_inside(positions_mm), np.array(spacing)
    voxels = np.argwhere(mask)
    box = np.array([voxels.min(0) - 0.5, voxels.max(0) + 0.5]) * spacing
    return Region(
        1.0 * (mask | (positions_mm[..., 0] > wall_from_mm)), spacing, box.mean(0), box, mask
    )


@pytest.mark.parametrize("spacing", [(0.6, 0.6, 0.8), (0.7, 0.7, 2.5)])
def test_shapes_have_their_known_sphericity(spacing):
    def create_spheroid(long_radius_mm):
        return lambda positions_mm: (
            np.linalg.norm(positions_mm / (5, long_radius_mm, 5), axis=-1) < 1
        )

    assert morphology.compute_sphericity(create_region(create_spheroid(5), spacing)) > 0.92
    assert morphology.compute_sphericity(
        create_region(create_spheroid(15), spacing)
    ) == pytest.approx(0.846, abs=0.05)
    assert (
        morphology.classify_shape(create_region(create_spheroid(5), spacing, 6), 0.5) == "pleural"
    )
    assert morphology.classify_shape(create_region(create_spheroid(5), spacing, 9), 0.5) == "round"

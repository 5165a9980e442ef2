"""The statistics against published values, SciPy, and slow versions that see every patient."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score, roc_curve

from fedrad_common.aggregation.sums import add_sums, decode_sums, encode_sums
from fedrad_common.statistics import inference
from fedrad_common.statistics.analysis import Analysis
from fedrad_common.statistics.curves import FALSE_POSITIVE_RATES, THRESHOLDS
from fedrad_common.statistics.design import ComparisonDesign
from tests.support import lesions, scans

OLD_RUN, NEW_RUN = "a" * 16, "b" * 16
DESIGN = ComparisonDesign(methods={"old": [OLD_RUN], "new": [NEW_RUN]}, pairs=[("new", "old")])
SEGMENTATION_STUDY = scans.create_study(labels={1: "organ"})
OUTCOME_STUDY = lesions.create_study(subgroups={"sex": ["F", "M"]})


def create_rows(patients=None, **columns):
    count = len(next(iter(columns.values())))
    patients = range(count) if patients is None else patients
    return [
        {"case_id": str(n), "patient": str(patient), "part": "organ"}
        | {name: np.asarray(values)[n].item() for name, values in columns.items()}
        for n, patient in enumerate(patients)
    ]


def create_site_analyses(study, rows_by_run, sites=4, min_patients=1, design=DESIGN):
    return [
        Analysis(
            study,
            design,
            {
                run: [r for r in rows if int(r["patient"]) % sites == n]
                for run, rows in rows_by_run.items()
            },
            min_patients,
        )
        for n in range(sites)
    ]


def compute_pooled_results(study, rows_by_run, design=DESIGN, **options):
    """Sum disjoint sites in fixed point, as the server does."""
    sites = create_site_analyses(study, rows_by_run, design=design, **options)
    totals = decode_sums(add_sums(encode_sums(site.compute_totals()) for site in sites))
    moments = decode_sums(add_sums(encode_sums(site.compute_moments(totals)) for site in sites))
    return Analysis(study, design).get_pooled_results(totals, moments)


def compute_site_results(study, rows_by_run, min_patients=1):
    totals = Analysis(study, DESIGN, rows_by_run, min_patients).compute_totals(
        include_site_intervals=True
    )
    return Analysis(study, DESIGN, None, min_patients).get_site_results(
        decode_sums(encode_sums(totals))
    )


def simulate_two_models(count, seed=0):
    rng = np.random.default_rng(seed)
    truth, sex = rng.random(count) < 0.35, rng.choice(["F", "M"], count)
    latent = 1.5 * truth - 1 + rng.normal(size=count)
    old = expit(latent + rng.normal(size=count))
    new = expit(latent + 0.4 * truth + 0.8 * rng.normal(size=count))
    rows_by_run = {
        run: create_rows(truth=truth.astype(int), probability=risk, **{"subgroup/sex": sex})
        for run, risk in ((OLD_RUN, old), (NEW_RUN, new))
    }
    return truth, sex, old, new, rows_by_run


def compute_delong_covariance(truth, *risks):
    """Return the AUCs and their covariance, pair by pair as in DeLong et al. (1988)."""
    concordance = np.array([np.sign(r[truth][:, None] - r[~truth]) / 2 + 0.5 for r in risks])
    covariance = (
        np.cov(concordance.mean(2)) / truth.sum() + np.cov(concordance.mean(1)) / (~truth).sum()
    )
    return concordance.mean((1, 2)), covariance


def compute_scipy_bca(statistic, *samples):
    results = stats.bootstrap(samples, statistic, paired=True, n_resamples=5000, batch=500, rng=0)
    return np.array(results.confidence_interval)


def assert_close(estimate, interval, tolerance):
    assert np.abs([estimate.low, estimate.high] - interval).max() < tolerance * (
        interval[1] - interval[0]
    )


def test_hanley_and_mcneils_ratings_give_the_published_auc_and_delong_error():
    counts = [33, 6, 6, 11, 2, 3, 2, 2, 11, 33]
    truth, rating = np.repeat([0] * 5 + [1] * 5, counts), np.repeat([*range(1, 6)] * 2, counts)
    rows_by_run = {
        OLD_RUN: create_rows(truth=truth, probability=np.full(109, 0.5)),
        NEW_RUN: create_rows(truth=truth, probability=rating / 6),
    }
    results = compute_pooled_results(OUTCOME_STUDY, rows_by_run)
    assert results.of("new", "auc").value == pytest.approx(0.8932, abs=5e-5)
    gain = results.of("new", "auc", against="old")
    assert gain.value / stats.norm.isf(gain.p / 2) == pytest.approx(0.0307, abs=5e-5)


def test_hollander_and_wolfes_pairs_give_the_published_wilcoxon_p():
    first = np.array([1.83, 0.50, 1.62, 2.48, 1.68, 1.88, 1.55, 3.06, 1.30]) / 4
    second = np.array([0.878, 0.647, 0.598, 2.05, 1.06, 1.29, 1.06, 3.14, 1.29]) / 4
    rows_by_run = {OLD_RUN: create_rows(dice=first), NEW_RUN: create_rows(dice=second)}
    for results in (
        compute_site_results(SEGMENTATION_STUDY, rows_by_run),
        compute_pooled_results(SEGMENTATION_STUDY, rows_by_run),
    ):
        assert results.of("new", "dice", against="old").p == pytest.approx(20 / 512, abs=1e-6)


@pytest.mark.parametrize(("count", "tolerance"), [(20, 0.15), (60, 0.08), (300, 0.05)])
def test_pooled_dice_agrees_with_scipy_on_the_pooled_patients(count, tolerance):
    rng = np.random.default_rng(count)
    old = rng.beta(12, 2, count)
    new = (old + rng.normal(0.005, 0.03, count)).clip(0, 1)
    rows_by_run = {
        OLD_RUN: create_rows(dice=old, hd95_mm=600 * (1 - old) ** 2),
        NEW_RUN: create_rows(dice=new),
    }
    results, site_results = (
        compute_pooled_results(SEGMENTATION_STUDY, rows_by_run),
        compute_site_results(SEGMENTATION_STUDY, rows_by_run),
    )
    for key, values in (
        (("old", "dice"), old),
        (("old", "hd95_mm"), 600 * (1 - old) ** 2),
        (("new", "dice", "old"), new - old),
    ):
        pooled_estimate, resampled = (
            next(f for f in x.figures if f.key[: len(key)] == key) for x in (results, site_results)
        )
        assert pooled_estimate.value == pytest.approx(values.mean(), abs=1e-6)
        assert_close(pooled_estimate, interval := compute_scipy_bca(np.mean, values), tolerance)
        assert_close(resampled, interval, 0.15)
    exact = stats.wilcoxon(new - old).pvalue
    assert resampled.p == pytest.approx(exact, abs=1e-6)
    assert pooled_estimate.p == pytest.approx(exact, rel=0.15)


def test_a_patients_scans_stay_together_and_repeats_count_once():
    dice = np.random.default_rng(0).beta(12, 2, 40)
    once = compute_pooled_results(
        SEGMENTATION_STUDY, dict.fromkeys((OLD_RUN, NEW_RUN), create_rows(dice=dice))
    ).of("old", "dice")
    copies = create_rows(np.repeat(range(40), 3), dice=np.repeat(dice, 3))
    repeated_scans = compute_pooled_results(
        SEGMENTATION_STUDY, dict.fromkeys((OLD_RUN, NEW_RUN), copies)
    ).of("old", "dice")
    repeats = {OLD_RUN: create_rows(dice=dice - 0.01), NEW_RUN: create_rows(dice=dice + 0.01)}
    runs = compute_pooled_results(
        SEGMENTATION_STUDY, repeats, ComparisonDesign(methods={"old": [OLD_RUN, NEW_RUN]})
    ).of("old", "dice")
    for estimate in (repeated_scans, runs):
        assert (estimate.value, estimate.low) == pytest.approx((once.value, once.low), abs=1e-6)
    assert (once.count, repeated_scans.count, runs.count) == (40, 120, 40)


def test_only_patients_whom_every_method_tested_are_compared():
    results = compute_pooled_results(
        SEGMENTATION_STUDY,
        {OLD_RUN: create_rows(dice=[0.1] * 8 + [0.9] * 8), NEW_RUN: create_rows(dice=[0.2] * 8)},
    )
    assert (results.patients, results.of("old", "dice").value) == (8, pytest.approx(0.1))


def test_pooled_tests_of_risks_agree_with_the_textbook_formulas():
    truth, sex, old, new, rows_by_run = simulate_two_models(400)
    results = compute_pooled_results(OUTCOME_STUDY, rows_by_run)

    def assert_agrees(estimate, value, variance, tolerance):
        assert estimate.value == pytest.approx(value, abs=tolerance)
        z = stats.norm.isf(estimate.p / 2)
        assert z == pytest.approx(abs(value) / np.sqrt(variance), abs=0.05)

    aucs, covariance = compute_delong_covariance(truth, new, old)
    assert results.of("new", "auc").value == pytest.approx(roc_auc_score(truth, new), abs=0.001)
    contrast = np.array([1, -1])
    variance = contrast @ covariance @ contrast
    assert_agrees(results.of("new", "auc", against="old"), aucs @ contrast, variance, 0.001)

    (men, men_variance), (women, women_variance) = (
        compute_delong_covariance(truth[sex == s], new[sex == s]) for s in "MF"
    )
    strata = results.of("new", "auc", subgroup="sex", group="M", against="F")
    assert_agrees(strata, (men - women)[0], men_variance + women_variance, 0.002)

    for name, changes in (("idi", new - old), ("nri", np.sign(new - old))):
        value = changes[truth].mean() - changes[~truth].mean()
        variance = stats.sem(changes[truth]) ** 2 + stats.sem(changes[~truth]) ** 2
        assert_agrees(results.of("new", name, against="old"), value, variance, 1e-6)

    welch = stats.ttest_ind(old[truth], old[~truth], equal_var=False)
    assert results.of("old", "separation").p == pytest.approx(welch.pvalue, rel=1e-3, abs=0)
    wilson = stats.binomtest((new[truth] >= 0.5).sum(), truth.sum()).proportion_ci(method="wilson")
    sensitivity = results.of("new", "sensitivity")
    assert (sensitivity.low, sensitivity.high) == pytest.approx(wilson, abs=1e-5)


@pytest.mark.parametrize(("count", "tolerance"), [(60, 0.15), (300, 0.06)])
def test_auc_intervals_agree_with_resampling_the_pooled_patients(count, tolerance):
    truth, _, _, new, rows_by_run = simulate_two_models(count, seed=1)

    def compute_rank_auc(truth, risk, axis):
        positive_count, negative_count = truth.sum(axis), (1 - truth).sum(axis)
        return (
            (
                (stats.rankdata(risk, axis=axis) * truth).sum(axis)
                - positive_count * (positive_count + 1) / 2
            )
            / positive_count
            / negative_count
        )

    interval = compute_scipy_bca(compute_rank_auc, 1.0 * truth, new)
    assert_close(
        compute_pooled_results(OUTCOME_STUDY, rows_by_run).of("new", "auc"),
        interval,
        tolerance,
    )
    assert_close(compute_site_results(OUTCOME_STUDY, rows_by_run).of("new", "auc"), interval, 0.15)


def test_pooled_curves_agree_with_those_of_the_pooled_risks():
    truth, _, _, new, rows_by_run = simulate_two_models(400)
    curves = compute_pooled_results(OUTCOME_STUDY, rows_by_run).curves["new"]
    false, true, _ = roc_curve(truth, new)
    assert np.abs(np.interp(FALSE_POSITIVE_RATES, false, true) - curves.sensitivity).mean() < 0.005
    for threshold, benefit in zip(THRESHOLDS[:80], curves.net_benefit, strict=False):
        is_treated = new >= threshold
        exact = (is_treated & truth).mean() - (is_treated & ~truth).mean() * threshold / (
            1 - threshold
        )
        assert benefit == pytest.approx(exact, abs=0.01)
    confidence, is_correct = np.maximum(new, 1 - new), (new >= 0.5) == truth
    bins = (confidence * 10).astype(int)
    ece = sum(abs((is_correct - confidence)[bins == b].sum()) for b in range(10)) / len(new)
    assert curves.ece == pytest.approx(ece, abs=0.01)


def test_few_perfectly_ranked_events_get_wide_intervals():
    rows = create_rows(truth=[1] * 4 + [0] * 30, probability=[0.9] * 4 + [0.1] * 30)
    results = compute_site_results(
        OUTCOME_STUDY, dict.fromkeys((OLD_RUN, NEW_RUN), rows), min_patients=5
    )
    assert results.of("new", "auc").low < 0.8 and results.of("new", "sensitivity").low < 0.6
    assert results.of("new", "risk_of_negatives") and not results.of("new", "risk_of_positives")
    assert results.of("new", "auc", against="old").p is None


@pytest.mark.parametrize(
    ("sexes", "released_groups"),
    [
        ("F" * 9 + "M" * 9, "FM"),
        ("F" * 16 + "MM", ""),
        ("F" * 16 + "??", ""),
        ("F" * 12 + "MMM???", "F"),
    ],
)
def test_small_subgroups_and_remainders_are_suppressed(sexes, released_groups):
    *_, rows_by_run = simulate_two_models(18)
    for rows in rows_by_run.values():
        for number, (row, sex) in enumerate(zip(rows, sexes, strict=True)):
            row |= {"subgroup/sex": sex, "truth": number % 2}
    results = compute_site_results(OUTCOME_STUDY, rows_by_run, min_patients=5)
    assert {estimate.group for estimate in results.figures if estimate.subgroup} == set(
        released_groups
    )


def test_single_positive_risk_is_released_only_as_its_bin():
    all_totals = [
        Analysis(OUTCOME_STUDY, DESIGN, dict.fromkeys((OLD_RUN, NEW_RUN), rows), 5).compute_totals(
            include_site_intervals=True
        )
        for risk in (0.7020, 0.7021)
        for rows in [
            create_rows(truth=[1] + [0] * 9, probability=[risk, *np.linspace(0.1, 0.5, 9)])
        ]
    ]
    assert all(np.array_equal(all_totals[0][name], all_totals[1][name]) for name in all_totals[0])


def test_grouped_site_sends_no_site_intervals():
    (site,) = create_site_analyses(OUTCOME_STUDY, simulate_two_models(30)[-1], sites=1)
    assert site.compute_totals(include_site_intervals=True)["own"].any()
    assert not site.compute_totals()["own"].any() and not site.compute_totals()["has_own"].any()


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holms_p_is_the_level_from_which_the_step_down_rule_rejects(p_values):
    def get_rejections(level):
        for step, p in enumerate(sorted(p_values)):
            if p * (len(p_values) - step) > level:
                return [p_value < p for p_value in p_values]
        return [True] * len(p_values)

    for level in (0.01, 0.05, 0.3, 0.9):
        assert list(inference.apply_holm_correction(p_values) <= level) == get_rejections(level)

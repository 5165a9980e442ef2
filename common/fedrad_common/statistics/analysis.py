"""The estimates of a comparison, from two sums over the sites.

1. `compute_totals`: the totals, which determine every value.
2. `compute_moments`: given the pooled totals, the sums of each patient's squared and cubed
   influence, and histograms of paired differences. They determine the pooled intervals and tests.

A site computes its own intervals by resampling. Resampled sums never leave it, because the values
of a few patients could be solved from a thousand of them.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.study import Study
from fedrad_common.metrics.classification import compute_auc_interval
from fedrad_common.statistics import inference
from fedrad_common.statistics.case_results import CaseResults, ResultRow, group_rows_by_method
from fedrad_common.statistics.curves import compute_curves
from fedrad_common.statistics.design import ComparisonDesign
from fedrad_common.statistics.measures import create_measures
from fedrad_common.statistics.metrics import MeanMetric, Measure, ProportionMetric
from fedrad_common.statistics.quantities import Auc, Mean, Quantity
from fedrad_common.statistics.results import Estimate, EstimateKey, StatisticalResults

MOMENT_SCALE = 2.0**22  # influences are small, and would underflow in fixed point
MIN_PATIENTS_PER_CLASS = 10  # to resample an AUC
MAX_PATIENTS_RESAMPLED = 2000  # the jackknife is quadratic, and the approximation agrees by then
VARIANCE_TOLERANCE = 1e-13


class _Total(NamedTuple):
    terms: np.ndarray
    patient_counts: np.ndarray


_Totals = Mapping[Quantity, _Total]
_Coefficients = list[tuple[Quantity, float]]


class Analysis:
    """Converts a site's test results to sums, and sums to estimates.

    A site passes its `rows_by_run`. The server passes none, and only reads sums.
    """

    def __init__(
        self,
        study: Study,
        design: ComparisonDesign,
        rows_by_run: Mapping[str, Sequence[ResultRow]] | None = None,
        min_patients: int = 1,
    ) -> None:
        definition = study.task_definition
        rows_by_method = group_rows_by_method(design, rows_by_run or {})
        self.patients = sorted({row["patient"] for row in rows_by_method[design.method_names[0]]})
        patient_indices = {patient: index for index, patient in enumerate(self.patients)}
        results_by_method = {
            method: CaseResults(rows, patient_indices, definition.row_keys, min_patients)
            for method, rows in rows_by_method.items()
        }
        metrics = definition.get_metrics(study)
        self._metrics = {metric.name: metric for metric in metrics}
        self._measures = create_measures(study, metrics, design, results_by_method)
        self._quantities = _list_quantities(self._measures.values())
        self._wilcoxon_keys = [key for key, m in self._measures.items() if m.test == "wilcoxon"]
        self._min_patients = min_patients

    def compute_totals(self, *, include_site_intervals: bool = False) -> Sums:
        """Return this site's first sum.

        Intervals and p-values are not additive, so only a site that reports separately may set
        `include_site_intervals`.
        """
        columns = [
            column
            for quantity in self._quantities
            for column in (quantity.terms.sum(axis=0), quantity.patient_counts)
        ]
        sums = {
            "patients": np.array(float(len(self.patients))),
            "totals": np.concatenate([[], *columns]),
        }
        inferences = self._infer_locally(sums) if include_site_intervals else self._create_nans()
        return sums | {"own": np.nan_to_num(inferences), "has_own": 1.0 * ~np.isnan(inferences)}

    def compute_moments(self, pooled_totals: Sums) -> Sums:
        """Return this site's second sum, given the sum of all sites' `compute_totals`."""
        totals = self._unpack_totals(pooled_totals)
        moments = np.zeros((len(self._measures), 2))
        for row, measure in zip(moments, self._measures.values(), strict=True):
            coefficients = _get_coefficients(measure, totals)
            if coefficients:
                influences = sum(
                    coefficient * (quantity.terms @ quantity.compute_gradient(*totals[quantity]))
                    for quantity, coefficient in coefficients
                )
                scaled = influences / _get_influence_scale(coefficients, totals)
                row[:] = np.sum(scaled**2), np.sum(scaled**3)
        histograms = [
            inference.bin_differences(self._compute_differences(key)) for key in self._wilcoxon_keys
        ]
        return {"moments": MOMENT_SCALE * moments, "differences": np.array(histograms, float)}

    def get_pooled_results(self, total_sums: Sums, moment_sums: Sums | None) -> StatisticalResults:
        """Return the pooled estimates. Without `moment_sums`, they have no intervals or tests."""
        if not moment_sums:
            return self._create_results(total_sums, self._create_nans())
        unbinned = map(inference.unbin_differences, moment_sums["differences"])
        differences = dict(zip(self._wilcoxon_keys, unbinned, strict=True))
        inferences = self._infer(self._unpack_totals(total_sums), moment_sums, differences, {})
        return self._create_results(total_sums, inferences)

    def get_site_results(self, total_sums: Sums) -> StatisticalResults:
        """Return the estimates of a site that computed its totals with its own intervals."""
        inferences = np.where(total_sums["has_own"], total_sums["own"].round(7), np.nan)
        return self._create_results(total_sums, inferences)

    def _create_nans(self) -> np.ndarray:
        """Return undefined inferences, with shape (measure, 3): low, high and p-value."""
        return np.full((len(self._measures), 3), np.nan)

    def _is_proportion(self, key: EstimateKey) -> bool:
        return isinstance(self._metrics[key.measure], ProportionMetric) and not key.against

    def _unpack_totals(self, total_sums: Sums) -> _Totals:
        widths = [
            width
            for quantity in self._quantities
            for width in (quantity.terms.shape[1], 2 if isinstance(quantity, Auc) else 1)
        ]
        segments = iter(np.split(total_sums["totals"], np.cumsum(widths)))
        return {q: _Total(next(segments), next(segments).round()) for q in self._quantities}

    def _compute_differences(self, key: EstimateKey) -> np.ndarray:
        """Return the difference in mean score for each patient that has both scores."""
        scores, reference_scores = (
            np.ma.masked_invalid([q.compute_value(q.terms) for q in quantities]).mean(axis=0)
            for _, quantities in self._measures[key].terms
        )
        return np.ma.compressed(scores - reference_scores)

    def _infer_locally(self, total_sums: Sums) -> np.ndarray:
        totals = self._unpack_totals(total_sums)
        differences = {key: self._compute_differences(key) for key in self._wilcoxon_keys}
        moment_sums = self.compute_moments(total_sums)
        intervals = self._resample_intervals(totals, moment_sums)
        inferences = self._infer(totals, moment_sums, differences, intervals)
        inferences[self._find_small_samples(totals)] = np.nan
        inferences[:, :2] = inferences[:, :2].round(4)
        return inferences

    def _find_small_samples(self, totals: _Totals) -> np.ndarray:
        """Return a mask of the measures that contain a mean of fewer than `min_patients`."""
        return np.array(
            [
                not self._is_proportion(key)
                and any(
                    isinstance(q, Mean) and totals[q].patient_counts[0] < self._min_patients
                    for q, _ in _get_coefficients(measure, totals)
                )
                for key, measure in self._measures.items()
            ],
            bool,
        )

    def _resample_intervals(
        self, totals: _Totals, moment_sums: Sums
    ) -> dict[EstimateKey, np.ndarray]:
        has_variance = moment_sums["moments"][:, 0] / MOMENT_SCALE > VARIANCE_TOLERANCE
        coefficients_by_key = {
            key: _get_coefficients(measure, totals)
            for key, measure in compress(self._measures.items(), has_variance)
            if not self._is_proportion(key)
        }
        if not coefficients_by_key or not 1 < len(self.patients) <= MAX_PATIENTS_RESAMPLED:
            return {}
        observed_values = {
            quantity: float(quantity.compute_value(totals[quantity].terms))
            for coefficients in coefficients_by_key.values()
            for quantity, _ in coefficients
        }

        def compute_statistics(multiplicities: np.ndarray) -> np.ndarray:
            # A resample that lacks a rare label or class keeps the observed value for it.
            values = {
                q: np.nan_to_num(q.compute_value(multiplicities @ q.terms), nan=observed)
                for q, observed in observed_values.items()
            }
            return np.array(
                [
                    sum(coefficient * values[quantity] for quantity, coefficient in coefficients)
                    for coefficients in coefficients_by_key.values()
                ]
            )

        # The same patients give the same resamples, which the server cannot reproduce.
        seed = int.from_bytes(hashlib.sha256(repr(self.patients).encode()).digest())
        intervals = inference.compute_bca_intervals(
            compute_statistics, len(self.patients), np.random.default_rng(seed)
        )
        return {
            key: interval
            for key, interval in zip(coefficients_by_key, intervals, strict=True)
            if interval[0] < interval[1]
        }

    def _infer(
        self,
        totals: _Totals,
        moment_sums: Sums,
        differences: Mapping[EstimateKey, np.ndarray],
        resampled_intervals: Mapping[EstimateKey, np.ndarray],
    ) -> np.ndarray:
        """Return low, high and p-value for each measure, with NaN where they are undefined."""
        inferences = self._create_nans()
        variances: dict[object, float] = {}  # by terms; a difference follows its two operands
        for row, (key, measure), (square_sum, cube_sum) in zip(
            inferences, self._measures.items(), moment_sums["moments"] / MOMENT_SCALE, strict=True
        ):
            coefficients = _get_coefficients(measure, totals)
            if not coefficients:
                continue
            value = _compute_value(coefficients, totals)
            scale = _get_influence_scale(coefficients, totals)
            variance = square_sum * scale**2 if square_sum > VARIANCE_TOLERANCE else 0.0
            variances[measure.terms] = variance
            total = totals[coefficients[0][0]]
            if self._is_proportion(key):
                sample_size = _compute_effective_sample_size(total, variance)
                row[:2] = inference.compute_wilson_interval(value, sample_size)
            elif _is_single_auc(measure) and not _can_resample_auc(total, variance):
                negative_count, positive_count = total.patient_counts
                row[:2] = compute_auc_interval(min(value, 1), positive_count, negative_count)
            elif variance and all(totals[q].patient_counts.min() > 1 for q, _ in coefficients):
                interval = inference.approximate_bca_interval(value, variance, cube_sum * scale**3)
                row[:2] = np.clip(resampled_intervals.get(key, interval), *self._get_bounds(key))

            if measure.test == "wilcoxon":
                row[2] = inference.compute_wilcoxon_p_value(differences[key])
            elif measure.test == "welch":
                operands = [quantities for _, quantities in measure.terms]
                row[2] = inference.compute_welch_p_value(
                    value,
                    [variances[(1, operand),] for operand in operands],
                    [max(totals[q].patient_counts[0] for q in operand) for operand in operands],
                )
            elif measure.test and not np.isnan(row[0]):
                row[2] = inference.compute_normal_p_value(value, variance)
        return inferences

    def _get_bounds(self, key: EstimateKey) -> tuple[float, float]:
        low, high = self._metrics[key.measure].bounds
        if len(self._measures[key].terms) == 1:
            return low, high
        limit = 2 * (high - low)  # IDI and NRI are differences of differences
        return -limit, limit

    def _create_results(self, total_sums: Sums, inferences: np.ndarray) -> StatisticalResults:
        totals, estimates, curves = self._unpack_totals(total_sums), [], {}
        for (key, measure), row, is_small_sample in zip(
            self._measures.items(),
            inferences.tolist(),
            self._find_small_samples(totals),
            strict=True,
        ):
            is_overall = key == EstimateKey(key.method, key.measure)
            # The summary has already released the overall value of such a metric.
            is_in_summary = is_overall and isinstance(self._metrics[key.measure], MeanMetric)
            coefficients = _get_coefficients(measure, totals)
            if not coefficients or (is_small_sample and not is_in_summary):
                continue
            low, high, p = (None if math.isnan(number) else number for number in row)
            count = round(max(q.count_cases(totals[q].terms) for q, _ in coefficients), 3)
            value = _compute_value(coefficients, totals)
            estimates.append(
                Estimate(**key._asdict(), value=value, count=count, low=low, high=high, p=p)
            )
            if is_overall and _is_single_auc(measure):
                curves[key.method] = compute_curves(totals[coefficients[0][0]].terms.reshape(2, -1))
        _set_adjusted_p_values(estimates)
        patient_count = round(float(total_sums["patients"]))
        return StatisticalResults(patients=patient_count, figures=estimates, curves=curves)


def compute_local_results(
    study: Study, design: ComparisonDesign, rows_by_run: Mapping[str, Sequence[ResultRow]]
) -> StatisticalResults:
    """Return a site's estimates without suppression. They must not leave the site."""
    analysis = Analysis(study, design, rows_by_run)
    return analysis.get_site_results(analysis.compute_totals(include_site_intervals=True))


def _list_quantities(measures: Iterable[Measure]) -> list[Quantity]:
    terms = (term for measure in measures for term in measure.terms)
    return list(dict.fromkeys(quantity for _, quantities in terms for quantity in quantities))


def _is_single_auc(measure: Measure) -> bool:
    (_, quantities), *other_terms = measure.terms
    return not other_terms and isinstance(quantities[0], Auc)


def _get_coefficients(measure: Measure, totals: _Totals) -> _Coefficients:
    """Return the measure as a linear combination, or an empty list if it is undefined."""
    coefficients: _Coefficients = []
    for sign, quantities in measure.terms:
        defined = [quantity for quantity in quantities if totals[quantity].patient_counts.all()]
        if not defined:
            return []
        coefficients += [(quantity, sign / len(defined)) for quantity in defined]
    return coefficients


def _compute_value(coefficients: _Coefficients, totals: _Totals) -> float:
    return float(sum(factor * q.compute_value(totals[q].terms) for q, factor in coefficients))


def _get_influence_scale(coefficients: _Coefficients, totals: _Totals) -> float:
    """Return an approximate bound on any patient's influence."""
    return max(1, *(abs(float(q.compute_value(totals[q].terms))) for q, _ in coefficients))


def _compute_effective_sample_size(total: _Total, variance: float) -> float:
    """Return the number of independent cases that would give a proportion this `variance`."""
    (success_count, case_count), (patient_count,) = total
    if not variance or patient_count < 2:
        return patient_count
    bernoulli_variance = success_count * (case_count - success_count) / case_count**2
    return min(case_count, bernoulli_variance / variance * patient_count / (patient_count - 1))


def _can_resample_auc(total: _Total, variance: float) -> bool:
    return bool(variance) and total.patient_counts.min() >= MIN_PATIENTS_PER_CLASS


def _set_adjusted_p_values(estimates: list[Estimate]) -> None:
    """Apply Holm's correction to the tests of one metric between methods, or between groups."""
    families = defaultdict(list)
    for estimate in estimates:
        if estimate.p is not None:
            families[estimate.measure, bool(estimate.subgroup)].append(estimate)
    for family in families.values():
        adjusted = inference.apply_holm_correction([estimate.p or 0 for estimate in family])
        for estimate, p_holm in zip(family, adjusted, strict=True):
            estimate.p_holm = float(p_holm)

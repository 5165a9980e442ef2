"""The per-case test results of each method at one site, as columns for metrics."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit

from fedrad_common.metrics.classification import LOG_ODDS_CENTERS, RISK_BIN_COUNT, get_risk_bins
from fedrad_common.statistics.design import BASELINE_METHOD, ComparisonDesign
from fedrad_common.statistics.metrics import Measure, Metric
from fedrad_common.statistics.quantities import Auc, Mean

# A row of scores.csv, with `patient`, and with `subgroup/NAME` for each of the study's subgroups.
ResultRow = Mapping[str, Any]
RowMask = np.ndarray | bool  # True selects every row


class CaseResults:
    """The rows of one method. A unit that several runs tested counts once, as their mean.

    A unit is identified by `case_id` and the columns `row_keys`. Missing numbers are NaN.
    """

    def __init__(
        self,
        rows: Sequence[ResultRow],
        patient_indices: Mapping[str, int],
        row_keys: Sequence[str],
        min_patients: int,
    ) -> None:
        self.min_patients = min_patients
        self.units = [(row["case_id"], *map(row.get, row_keys)) for row in rows]
        self._rows, self._patient_count = rows, len(patient_indices)
        unit_counts = Counter(self.units)
        self._row_weights = np.array([1 / unit_counts[unit] for unit in self.units])
        self._row_patients = np.array([patient_indices[row["patient"]] for row in rows], int)
        self._text_columns: dict[str, np.ndarray] = {}
        self._measures: dict[str, Measure | None] = {}
        self.truth, self.risk = self.get_numbers("truth"), self.get_numbers("probability")
        self.has_truth = ~np.isnan(self.truth)

    @cached_property
    def predicted(self) -> np.ndarray:
        """The predicted class of each row: its column `predicted`, or else a risk from 0.5."""
        stated = self.get_numbers("predicted")
        return np.where(np.isnan(stated), self.risk >= 0.5, stated)

    @cached_property
    def releasable_risk(self) -> np.ndarray:
        """`risk`, rounded to bin centres in a class with fewer than `min_patients` patients.

        The mean of a few risks must reveal no more than their histogram does.
        """
        risk = self.risk
        for label in (0, 1):
            is_in_class = self.truth == label
            if np.count_nonzero(self.sum_by_patient(is_in_class)) < self.min_patients:
                risk = np.where(is_in_class, expit(LOG_ODDS_CENTERS)[get_risk_bins(risk)], risk)
        return risk

    def get_numbers(self, column: str) -> np.ndarray:
        """Return the values of a numeric `column`."""
        return np.array([row.get(column, np.nan) for row in self._rows], float)

    def find_rows(self, column: str, value: str) -> np.ndarray:
        """Return a mask of the rows whose text `column` equals `value`."""
        if column not in self._text_columns:
            self._text_columns[column] = np.array([row.get(column, "") for row in self._rows], str)
        return self._text_columns[column] == value

    def sum_by_patient(self, values: np.ndarray) -> np.ndarray:
        """Return each patient's sum of the per-row `values`."""
        return np.bincount(self._row_patients, values, self._patient_count).astype(float)

    def get_risk_by_unit(self) -> dict[tuple[Any, ...], float]:
        """Return each unit's mean risk over the runs that tested it."""
        risks: dict[tuple[Any, ...], float] = defaultdict(float)
        for unit, risk in zip(self.units, self._row_weights * self.risk, strict=True):
            risks[unit] += risk
        return risks

    def create_mean(self, values: np.ndarray, selected: RowMask = True) -> Mean:
        """Return the mean of the per-row `values` over the `selected` rows, ignoring NaN."""
        weights = self._row_weights * (selected & ~np.isnan(values))
        columns = (weights * np.nan_to_num(values), weights)
        return Mean(np.column_stack([self.sum_by_patient(column) for column in columns]))

    def create_auc(self, selected: RowMask = True) -> Auc:
        """Return the AUC over the `selected` rows that have a `truth`."""
        mask = selected & self.has_truth
        columns = self.truth[mask].astype(int) * RISK_BIN_COUNT + get_risk_bins(self.risk[mask])
        indices = self._row_patients[mask], columns
        shape = self._patient_count, 2 * RISK_BIN_COUNT
        return Auc(sparse.csr_array((self._row_weights[mask], indices), shape))

    def find_measure(self, metric: Metric) -> Measure | None:
        """Return `metric` over all rows, if it has a measure.

        The result is cached, so that differences share their quantities with their operands.
        """
        if metric.name not in self._measures:
            self._measures[metric.name] = metric.create_measure(self)
        return self._measures[metric.name]

    def get_measure(self, metric: Metric) -> Measure:
        """Return `find_measure(metric)`. Raises `ValueError` if the metric has no measure."""
        measure = self.find_measure(metric)
        if measure is None:
            raise ValueError(f"The metric '{metric.name}' does not implement `create_measure`.")
        return measure


def group_rows_by_method(
    design: ComparisonDesign, rows_by_run: Mapping[str, Sequence[ResultRow]]
) -> dict[str, list[ResultRow]]:
    """Return each method's rows, for the patients that every method has tested."""
    all_rows = {
        method: [row for run_id in run_ids for row in rows_by_run.get(run_id, ())]
        for method, run_ids in design.methods.items()
    }
    patients = set.intersection(*({row["patient"] for row in rows} for rows in all_rows.values()))
    rows_by_method = {
        method: [row for row in rows if row["patient"] in patients]
        for method, rows in all_rows.items()
    }
    if design.baseline:
        rows = rows_by_method[design.method_names[0]]
        rows_by_method[BASELINE_METHOD] = [_convert_to_baseline_row(row) for row in rows]
    return rows_by_method


def _convert_to_baseline_row(row: ResultRow) -> ResultRow:
    risk = row["clinical_probability"]
    return {**row, "probability": risk, "predicted": risk >= 0.5}

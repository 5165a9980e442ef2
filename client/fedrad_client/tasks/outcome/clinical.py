"""The clinical baseline: a random forest on a site's clinical columns."""

from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from fedrad_client.data.cases import Case
from fedrad_client.data.table import normalize_category
from fedrad_client.data.targets import extract_number, get_cell

TREE_COUNT = 200
MIN_CASES_PER_LEAF = 5


class ClinicalBaseline:
    """A random forest fitted to `cases`.

    A column is numeric if at least half of its nonempty cells are numbers. Others are one-hot.
    """

    def __init__(self, columns: Sequence[str], cases: Sequence[Case], seed: int) -> None:
        self._categories: dict[str, list[str] | None] = {}
        for column in columns:
            cells = [cell for case in cases if (cell := get_cell(case.cells, column))]
            is_numeric = np.isfinite([_parse_cell(cell) for cell in cells]).sum() >= len(cells) / 2
            categories = None if is_numeric else sorted(set(map(normalize_category, cells)))
            self._categories[column] = categories
        self._forest = RandomForestClassifier(
            TREE_COUNT,
            min_samples_leaf=MIN_CASES_PER_LEAF,
            class_weight="balanced",
            random_state=seed,
        ).fit([self._encode_case(case) for case in cases], [case.target for case in cases])

    def predict_risk(self, case: Case) -> float:
        """Return the probability that `case` is positive."""
        probabilities = self._forest.predict_proba([self._encode_case(case)])[0]
        return float(probabilities @ self._forest.classes_)

    def _encode_case(self, case: Case) -> list[float]:
        features: list[float] = []
        for column, categories in self._categories.items():
            cell = get_cell(case.cells, column) or ""
            if categories:
                features += [normalize_category(cell) == category for category in categories]
            else:
                features.append(_parse_cell(cell))
        return features


def _parse_cell(cell: str) -> float:
    """Return the number in `cell`, or NaN, which the forest treats as missing."""
    number = extract_number(cell)
    return np.nan if number is None else float(np.clip(number, -1e30, 1e30))

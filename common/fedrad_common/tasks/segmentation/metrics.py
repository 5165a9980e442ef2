"""Segmentation scores as sums that may leave a site, and their summary."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from fedrad_common.aggregation.sums import Sums
from fedrad_common.metrics.summary import Summary
from fedrad_common.statistics.metrics import OVERLAP_METRICS

MEAN_METRICS = tuple(metric.name for metric in OVERLAP_METRICS)
COUNT_METRICS = ("missed", "spurious", "absent")
_COLUMNS = MEAN_METRICS + COUNT_METRICS


def sum_scores(cases: Sequence[Sequence[Mapping[str, float]]], label_count: int) -> Sums:
    """Return the sums of `cases`, each of which is the output of `score_labels`."""
    totals, defined_counts = np.zeros((2, label_count, len(_COLUMNS)))
    for case in cases:
        totals += [[scores.get(name, 0) for name in _COLUMNS] for scores in case]
        defined_counts += [[name in scores for name in _COLUMNS] for scores in case]
    return {"cases": np.array(float(len(cases))), "totals": totals, "defined": defined_counts}


def summarize_label_sums(label_names: Sequence[str], sums: Sums) -> Summary | None:
    """Return each label's mean over cases under `parts`, and the mean of those over labels."""
    if not sums["cases"]:
        return None
    by_label: dict[str, Summary] = {}
    for label, totals, counts in zip(label_names, sums["totals"], sums["defined"], strict=True):
        by_label[label] = {
            name: round(total) if name in COUNT_METRICS else float(total / count)
            for name, total, count in zip(_COLUMNS, totals, counts, strict=True)
            if count or name in COUNT_METRICS
        }
    summary: Summary = {"cases": round(float(sums["cases"]))}
    for name in _COLUMNS:
        values = [scores[name] for scores in by_label.values() if name in scores]
        if values:
            summary[name] = sum(values) if name in COUNT_METRICS else fmean(values)
    return summary | {"parts": by_label}

"""Nodule scores as sums that may leave a site, and their summary."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedrad_common.aggregation.groups import find_suppressed_subgroups
from fedrad_common.aggregation.sums import Sums, add_sums
from fedrad_common.metrics import classification
from fedrad_common.metrics.classification import RELIABILITY_BIN_COUNT, compute_calibration_error
from fedrad_common.metrics.summary import Summary
from fedrad_common.tasks.nodule.subgroups import SUBGROUPS
from fedrad_common.tasks.nodule.triage import ZONES

MASK_METRICS = ("dice", "iou", "recall", "precision", "voxel_specificity", "assd_mm", "hd95_mm")
STABILITY_METRICS = ("disturbed_dice", "settled_dice", "centre_error_mm", "radius_error_mm")
MEAN_METRICS = (*MASK_METRICS, *STABILITY_METRICS, "brier", "coverage", "single_label")
DECISION_THRESHOLD = 0.5
ECE_RESAMPLE_COUNT = 1000

NoduleRow = Mapping[str, Any]  # one nodule's results, without the scores that are undefined


def compute_validation_sums(case_count: int, rows: Sequence[NoduleRow]) -> Sums:
    """Return the sums to send in every round, which include no histogram."""
    risk_sums = classification.replace_histogram_with_auc(_sum_risks(rows))
    return _sum_means(case_count, rows) | risk_sums


def compute_test_sums(case_count: int, rows: Sequence[NoduleRow]) -> Sums:
    """Return the sums of the test, which add reliability bins, triage zones and subgroups."""
    reliability = np.zeros((RELIABILITY_BIN_COUNT, 3))  # count, risk sum, malignant count
    zones = np.zeros((len(ZONES), 2, 2))  # a confusion matrix for each zone
    uncertainty = np.zeros((2, 3))  # correct, incorrect: count, aleatoric sum, epistemic sum
    for row in _filter_labelled(rows):
        truth, risk = row["truth"], row["probability"]
        predicted = int(risk >= DECISION_THRESHOLD)
        bin_index = min(int(risk * RELIABILITY_BIN_COUNT), RELIABILITY_BIN_COUNT - 1)
        reliability[bin_index] += 1, risk, truth
        zones[ZONES.index(row["triage"]), truth, predicted] += 1
        uncertainty[int(truth != predicted)] += 1, row.get("aleatoric", 0), row["epistemic"]
    sums = {"reliability": reliability, "zones": zones, "uncertainty": uncertainty}
    for subgroup, groups in SUBGROUPS.items():
        rows_by_group = [[row for row in rows if row.get(subgroup) == group] for group in groups]
        sums[f"{subgroup}/dice"] = np.array([_sum_column(r, "dice") for r in rows_by_group])
        sums[f"{subgroup}/histogram"] = np.array(
            [_sum_risks(r)["histogram"] for r in rows_by_group]
        )
    return _sum_means(case_count, rows) | _sum_risks(rows) | sums


def suppress_small_subgroups(patient_sums: Sequence[Sums], min_patients: int) -> Sums:
    """Return the total of `patient_sums`, without the cells of fewer than `min_patients`."""
    total = add_sums(patient_sums)
    if not total:
        return total

    def get_membership(name: str) -> np.ndarray:
        return np.array([sums[name][:, 0] > 0 for sums in patient_sums])

    for subgroup in SUBGROUPS:
        is_suppressed = find_suppressed_subgroups(get_membership(f"{subgroup}/dice"), min_patients)
        for name in ("dice", "histogram"):
            total[f"{subgroup}/{name}"][is_suppressed] = 0
    total["uncertainty"][get_membership("uncertainty").sum(axis=0) < min_patients] = 0
    # A small reliability bin keeps its counts, and its risks are replaced by the bin's centre.
    is_small_bin = get_membership("reliability").sum(axis=0) < min_patients
    bins = total["reliability"]
    centers = (np.arange(RELIABILITY_BIN_COUNT) + 0.5) / RELIABILITY_BIN_COUNT
    bins[:, 1] = np.where(is_small_bin, bins[:, 0] * centers, bins[:, 1])
    return total


def summarize_nodule_sums(sums: Sums) -> Summary | None:
    """Return the scores of validation or test sums, or None if they cover no nodule."""
    case_count, nodule_count = sums["counts"].round().astype(int).tolist()
    if not nodule_count:
        return None
    counts, totals = sums["means"].T.tolist()
    summary = classification.summarize_risks(sums) or {}
    summary |= {"cases": case_count, "nodules": nodule_count, "outlined": round(counts[0])}
    for name, count, total in zip(MEAN_METRICS, counts, totals, strict=True):
        if count:
            summary[name] = total / count
    if "dice" in summary or "brier" in summary:
        summary["dice_less_brier"] = summary.get("dice", 0) - summary.get("brier", 0)
    if "zones" in sums:
        summary["subgroups"] = {name: _summarize_subgroup(sums, name) for name in SUBGROUPS}
        if sums["confusion"].any():
            summary["confusion"] = sums["confusion"].round().astype(int).tolist()
            summary |= _summarize_reliability(sums["reliability"])
            summary["zones"] = _summarize_zones(sums["zones"])
            summary["uncertainty"] = _summarize_uncertainty(sums["uncertainty"])
    return summary


def _summarize_reliability(bins: np.ndarray) -> Summary:
    counts, risk_sums, malignant_counts = bins.T
    mean_risks, nodule_count = risk_sums / np.maximum(counts, 1), round(counts.sum())
    probabilities = np.round([counts - malignant_counts, malignant_counts]).ravel() / nodule_count
    resamples = np.random.default_rng(0).multinomial(
        nodule_count, probabilities, ECE_RESAMPLE_COUNT
    )
    benign, malignant = resamples.reshape(-1, 2, RELIABILITY_BIN_COUNT).transpose(1, 0, 2)
    resampled_bins = np.stack(
        [benign + malignant, (benign + malignant) * mean_risks, malignant], -1
    )
    rows = np.column_stack([counts, mean_risks, malignant_counts]).tolist()
    return {
        "ece": float(compute_calibration_error(bins)),
        "ece_interval": np.percentile(
            compute_calibration_error(resampled_bins), (2.5, 97.5)
        ).tolist(),
        "reliability": [
            {"nodules": round(count), "risk": risk, "malignant": malignant_count / count}
            for count, risk, malignant_count in rows
            if count
        ],
    }


def _summarize_zones(zone_sums: np.ndarray) -> Summary:
    confusions, zones = zone_sums.round().astype(int), {}
    for zone, confusion in zip(ZONES, confusions, strict=True):
        count = int(confusion.sum())
        fraction = count / int(confusions.sum())
        zones[zone] = {"nodules": count, "share": fraction, "positives": int(confusion[1].sum())}
        if count:
            zones[zone]["accuracy"] = float(confusion.trace() / count)
    return zones


def _summarize_uncertainty(uncertainty_sums: np.ndarray) -> Summary:
    rows = zip(("right", "wrong"), uncertainty_sums.tolist(), strict=True)
    return {
        name: {
            "nodules": round(count),
            "aleatoric": aleatoric / count,
            "epistemic": epistemic / count,
        }
        for name, (count, aleatoric, epistemic) in rows
        if count
    }


def _summarize_subgroup(sums: Sums, subgroup: str) -> Summary:
    groups = {}
    dice_sums, histograms = sums[f"{subgroup}/dice"].tolist(), sums[f"{subgroup}/histogram"]
    for group, (count, dice_sum), histogram in zip(
        SUBGROUPS[subgroup], dice_sums, histograms, strict=True
    ):
        if count:
            scores = {"nodules": round(count), "dice": dice_sum / count}
            scores["positives"] = round(histogram[1].sum())
            auc = classification.compute_auc(histogram)
            groups[group] = scores if auc is None else scores | {"auc": auc}
    return groups


def _filter_labelled(rows: Sequence[NoduleRow]) -> list[NoduleRow]:
    return [row for row in rows if "truth" in row]


def _sum_column(rows: Sequence[NoduleRow], name: str) -> tuple[float, float]:
    """Return the count and the sum of the defined values."""
    values = [row[name] for row in rows if name in row]
    return float(len(values)), float(sum(values))


def _sum_means(case_count: int, rows: Sequence[NoduleRow]) -> Sums:
    return {
        "counts": np.array([case_count, len(rows)], float),
        "means": np.array([_sum_column(rows, name) for name in MEAN_METRICS]),
    }


def _sum_risks(rows: Sequence[NoduleRow]) -> Sums:
    rows = _filter_labelled(rows)
    truth, risks = [row["truth"] for row in rows], [row["probability"] for row in rows]
    return classification.sum_risks(truth, risks, DECISION_THRESHOLD)

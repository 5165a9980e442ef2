import json

import numpy as np
import pytest
import torch
from monai import metrics
from monai.metrics.utils import get_mask_edges, get_surface_distance
from scipy import ndimage

from fedrad_common.aggregation.sums import add_sums
from fedrad_common.metrics.segmentation import score_labels
from fedrad_common.tasks.segmentation.metrics import sum_scores
from tests.support import scans

SPACING_MM = [0.7, 1.1, 3.0]


def create_label_map(seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(24, 20, 12)), 2)
    return np.digitize(field, np.quantile(field, (0.6, 0.85))).astype(np.uint8)


def summarize_pairs(*pairs):
    sums = [sum_scores([list(score_labels(*pair, 2, SPACING_MM))], 2) for pair in pairs]
    return scans.create_study().summarize_sums(add_sums(sums))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(4))
def test_scores_match_monai(seed):
    reference = create_label_map(seed)
    predicted = np.asfortranarray(
        np.roll(reference, 2, 0) if seed % 2 else create_label_map(seed + 9)
    )
    for label, scores in enumerate(score_labels(predicted, reference, 2, SPACING_MM), start=1):
        pair = [
            torch.tensor(label_map == label)[None, None] for label_map in (predicted, reference)
        ]
        confusion = metrics.get_confusion_matrix(*(mask.float() for mask in pair))
        a, b = get_mask_edges(predicted == label, reference == label)
        distances = [get_surface_distance(*edges, spacing=SPACING_MM) for edges in ((a, b), (b, a))]
        expected = {
            "dice": metrics.compute_dice(*pair),
            "iou": metrics.compute_iou(*pair),
            "precision": metrics.compute_confusion_matrix_metric("precision", confusion),
            "recall": metrics.compute_confusion_matrix_metric("recall", confusion),
            "assd_mm": metrics.compute_average_surface_distance(
                *pair, True, True, spacing=SPACING_MM
            ),
            # MONAI's own HD95 is the larger of two one-way percentiles; ours pools both ways.
            "hd95_mm": np.percentile(np.concatenate(distances), 95),
        }
        assert scores == pytest.approx(
            {name: value.item() for name, value in expected.items()}, 1e-5
        )


def test_empty_prediction_never_improves_scores():
    reference, distant = np.zeros((2, 24, 20, 12), np.uint8)
    reference[0, 0, 0], distant[-1, -1, -1] = 1, 1
    good_pair = (np.roll(create_label_map(0), 1, 0), create_label_map(0))
    before, after = (
        summarize_pairs(good_pair, (distant, reference)),
        summarize_pairs(good_pair, (distant * 0, reference)),
    )
    assert all(after[name] <= before[name] for name in ("dice", "iou", "precision", "recall"))
    assert all(after[name] > before[name] for name in ("assd_mm", "hd95_mm"))
    assert (before["missed"], after["missed"], after["absent"]) == (0, 1, 1)
    json.dumps(after, allow_nan=False)


def test_absent_label_counts_only_if_predicted():
    head = (create_label_map(0) == 1).astype(np.uint8)
    correct, spurious = summarize_pairs((head, head)), summarize_pairs((create_label_map(0), head))
    assert (correct["dice"], correct["parts"]["tail"]) == (
        1,
        {"missed": 0, "spurious": 0, "absent": 1},
    )
    assert (spurious["dice"], spurious["spurious"]) == (0.5, 1)

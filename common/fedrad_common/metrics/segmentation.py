"""Overlap and surface distances between a predicted label map and its reference."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

LabelScores = dict[str, float]  # only the scores that are defined for the case


def find_label_boxes(label_map: np.ndarray, label_count: int) -> list[tuple[slice, ...] | None]:
    """Return the bounding box of each label from 1 to `label_count`, or None if it is absent."""
    # `find_objects` is slow over background, so that is cropped first.
    spans = [np.flatnonzero(label_map.max(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1))]
    if not len(spans[0]):
        return [None] * label_count
    cropped = label_map[tuple(slice(span[0], span[-1] + 1) for span in spans)]

    def add_crop_offset(box: tuple[slice, ...]) -> tuple[slice, ...]:
        sides = zip(box, spans, strict=True)
        return tuple(slice(side.start + span[0], side.stop + span[0]) for side, span in sides)

    boxes = ndimage.find_objects(cropped, label_count)
    return [add_crop_offset(box) if box else None for box in boxes]


def score_labels(
    predicted: np.ndarray,
    reference: np.ndarray,
    label_count: int,
    spacing_mm: Sequence[float] | None,
) -> Iterator[LabelScores]:
    """Yield the scores of each label from 1 to `label_count`. Distances require `spacing_mm`.

    A label that is in only one of the 3D maps gets the worst possible scores: no overlap, and the
    scan's diagonal as its distances. Omitting a label therefore never improves a mean.
    """
    boxes = zip(
        find_label_boxes(predicted, label_count),
        find_label_boxes(reference, label_count),
        strict=True,
    )
    for label, (predicted_box, reference_box) in enumerate(boxes, start=1):
        if not predicted_box and not reference_box:
            yield {"absent": 1}
        elif not predicted_box or not reference_box:
            scores = {"dice": 0.0, "iou": 0.0, "precision": 0.0}
            scores |= {"missed": 1, "recall": 0.0} if reference_box else {"spurious": 1}
            if spacing_mm:
                diagonal_mm = float(np.linalg.norm(np.multiply(predicted.shape, spacing_mm)))
                scores |= {"assd_mm": diagonal_mm, "hd95_mm": diagonal_mm}
            yield scores
        else:
            box = tuple(
                slice(min(a.start, b.start), max(a.stop, b.stop))
                for a, b in zip(predicted_box, reference_box, strict=True)
            )
            yield _score_masks(predicted[box] == label, reference[box] == label, spacing_mm)


def _score_masks(
    predicted: np.ndarray, reference: np.ndarray, spacing_mm: Sequence[float] | None
) -> LabelScores:
    predicted_count, reference_count, overlap_count = (
        int(np.count_nonzero(mask)) for mask in (predicted, reference, predicted & reference)
    )
    scores = {
        "dice": 2 * overlap_count / (predicted_count + reference_count),
        "iou": overlap_count / (predicted_count + reference_count - overlap_count),
        "precision": overlap_count / predicted_count,
        "recall": overlap_count / reference_count,
    }
    if spacing_mm:
        predicted_points = _get_surface_points_mm(predicted, spacing_mm)
        reference_points = _get_surface_points_mm(reference, spacing_mm)
        to_prediction = KDTree(predicted_points).query(reference_points)[0]
        to_reference = KDTree(reference_points).query(predicted_points)[0]
        distances_mm = np.concatenate([to_prediction, to_reference])
        scores["assd_mm"] = float(distances_mm.mean())
        scores["hd95_mm"] = float(np.percentile(distances_mm, 95))
    return scores


def _get_surface_points_mm(mask: np.ndarray, spacing_mm: Sequence[float]) -> np.ndarray:
    return np.argwhere(mask & ~ndimage.binary_erosion(mask)) * np.asarray(spacing_mm)

"""The planned values that only segmentation has."""

from fedrad_common.planning.plan import TaskPlan


class SegmentationPlan(TaskPlan):
    """How patches are placed and augmented, and how predictions are postprocessed."""

    connected_labels: list[str]  # their small components are removed from predictions
    # True: training centres patches on the labels' bounding box, and prediction does the same
    # after a search with sliding windows.
    is_target_centered: bool
    has_strong_augmentation: bool
    mirror_axes: list[int]  # mirrored in training, and averaged over in prediction

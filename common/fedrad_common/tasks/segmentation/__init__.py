"""The task `segmentation`: a label map of each scan."""

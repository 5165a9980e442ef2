"""The nodule task: segmentation, malignancy risk and triage of lung nodules."""

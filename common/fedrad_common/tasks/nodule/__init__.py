"""The task `nodule`: the mask, malignancy risk and triage zone of each lung nodule."""

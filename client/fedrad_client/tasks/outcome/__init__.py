"""The outcome task: predicts a patient's risk from images of a lesion."""

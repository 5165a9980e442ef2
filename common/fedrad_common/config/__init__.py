"""The schema and the validation of the study file."""

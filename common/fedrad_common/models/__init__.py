"""Model directories and model cards."""

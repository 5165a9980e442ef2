"""Training, evaluation and comparison, each as a list of resumable stages."""

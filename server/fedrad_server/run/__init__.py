"""The stored state of runs and comparisons: checkpoints, journal, events and metrics."""

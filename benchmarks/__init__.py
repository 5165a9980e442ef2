"""Comparisons with peers, each in one run on one machine: `python -m benchmarks --help`."""

"""Comparisons of several methods on the same patients."""

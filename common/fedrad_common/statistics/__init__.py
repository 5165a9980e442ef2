"""Confidence intervals and hypothesis tests by patient, from sums that may leave a site."""

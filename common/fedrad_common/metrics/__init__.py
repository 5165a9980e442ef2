"""Scores of single cases, as sums that add up across sites, and summaries of those sums."""

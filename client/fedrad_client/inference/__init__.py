"""Runs a finished model: prediction, output writers, evaluation and the site's reports."""

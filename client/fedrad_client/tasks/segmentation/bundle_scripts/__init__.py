"""The code that a fedrad bundle runs."""

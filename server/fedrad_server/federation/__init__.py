"""Coordination of a run's sites: states, selection, quorum, retries and aggregation rounds."""

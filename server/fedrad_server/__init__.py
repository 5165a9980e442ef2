"""The coordinator's server. It imports no code that reads a scan."""

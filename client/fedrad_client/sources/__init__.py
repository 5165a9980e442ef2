"""Implementations of `DataSource`."""

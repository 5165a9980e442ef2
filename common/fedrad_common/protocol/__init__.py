"""Typed requests and responses between the server and its sites."""

"""Fixed-point encoding and secure aggregation, as pure functions over arrays."""

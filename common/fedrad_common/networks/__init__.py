"""Network architectures, shared layers, and conversion between networks and named arrays."""

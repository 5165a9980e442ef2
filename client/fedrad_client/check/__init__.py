"""`fedrad client check`: diagnostics of a site's data, device and connection."""

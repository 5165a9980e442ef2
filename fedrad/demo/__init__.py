"""`fedrad demo`: a federation on generated scans."""

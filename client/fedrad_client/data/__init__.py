"""Cases and their targets, splits and cache, independent of where the scans are stored."""

"""Volumes, their geometry and resampling, and image file formats."""

"""Simulation of a federation on one machine."""

"""Measurements of survival, speed and size. docs/measurements.md has the method and the figures."""

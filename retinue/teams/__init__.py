"""Turns a team file into a checked, immutable definition."""

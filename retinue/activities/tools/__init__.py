"""Runs the tools of a team."""

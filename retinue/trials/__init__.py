"""Runs many tasks and compares them: `batch`, `eval` and `stress`, on one runner and one report."""

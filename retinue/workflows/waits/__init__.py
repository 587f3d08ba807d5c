"""Waits for signals and for time, which involve no person."""

"""Replays providers' recorded replies through the worker's own path, and compares with the raw bodies."""

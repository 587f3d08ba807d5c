"""Runs seeded tasks while processes are killed and the model misbehaves, and then checks every promise."""

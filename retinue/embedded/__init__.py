"""Starts Temporal, ClickHouse and the local model on this machine, on loopback, in the background."""

"""Holds the ledger up against Temporal's histories, and restores from them what it lacks."""

"""Checks the ledger against Temporal's histories, and restores missing events from them."""

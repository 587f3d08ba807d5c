"""Reads the ledger's events back as tasks, traces, prompts, rounds and costs."""

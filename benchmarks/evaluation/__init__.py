"""A real evaluation with the local model, and queries over a large ledger."""

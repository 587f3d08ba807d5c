"""What the ledger records: events, the facts of each kind, and feedback."""

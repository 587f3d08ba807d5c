"""One model call or tool call, with its attempts, its retries and its events in the ledger."""

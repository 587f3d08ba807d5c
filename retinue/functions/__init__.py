"""The worker's side of a code step: the function's `Context`, and the session that keeps the function running."""

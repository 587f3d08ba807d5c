"""Every effect that a task has. Activities decide nothing: they report, and the workflow chooses."""

"""Follows a task or a round as it happens."""

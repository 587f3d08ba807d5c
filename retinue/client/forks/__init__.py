"""Forks: tasks that reuse the results of another."""

"""Undoes the writes of work that has failed, and reports those that still stand."""

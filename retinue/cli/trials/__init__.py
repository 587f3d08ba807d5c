"""The commands that run many tasks and report on them."""

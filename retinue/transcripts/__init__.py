"""Pure functions on a transcript's messages: how a view shows them, and how to compact them."""

"""The engine's revision. A task pins it, so that its history replays after the engine's words have changed."""

REVISION = 2
"""Release 0.1.0 is revision 1. What differs in that one is in the modules named `revision1`."""

"""The engine's revision. A task pins it, so that its history still replays after the engine's prompts change."""

REVISION = 2
"""Release 0.1.0 is revision 1. The modules named `revision1` keep its behaviour where that differs."""

"""The shapes of everything that is written down: team files, definitions, calls, envelopes and events."""

"""From a team file to a checked, immutable definition."""

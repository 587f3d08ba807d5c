"""Speed beside the peers, and how time and memory grow."""

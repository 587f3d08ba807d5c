"""The worker's side of a team's coordinator: its client, its caps and its recovery."""

"""Recorded conversations, replayed through Retinue and its peers."""

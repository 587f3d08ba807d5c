"""Holds, in which a step waits for a person: opening and summarising them, and validating their answers."""

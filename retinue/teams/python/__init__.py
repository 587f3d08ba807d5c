"""Teams that are written in Python, and their conversion to the data of a team file."""

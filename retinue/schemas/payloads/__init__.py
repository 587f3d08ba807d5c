"""What workflows send to activities and to one another, and what they get back."""

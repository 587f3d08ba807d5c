"""What the workflows need on top of Temporal's SDK: starting activities, waiting, and recording events."""

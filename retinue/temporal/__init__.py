"""What Retinue adds to Temporal's SDK: a runner, encryption and helpers for requests."""

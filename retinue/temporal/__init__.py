"""What Retinue adds to Temporal's SDK: a runner, payloads, encryption and helpers for requests."""

"""Runs random teams under random faults in the simulator, and checks the promises against the logs of its world."""

"""Runs the engine in one thread, with no service and in virtual time.

The workflows, the activities, the workers' wiring and the client are the real ones. The simulator stands in
for Temporal's server and the SDK's core, and keeps the ledger in memory. docs/testing.md says how to use it.
"""

from retinue.simulator.loop import VirtualLoop, run_virtually
from retinue.simulator.simulation import Simulation

__all__ = ["Simulation", "VirtualLoop", "run_virtually"]

"""Every decision that a task makes. Deterministic, with no I/O.

One rule makes continue-as-new possible anywhere: whatever a coroutine has done, it writes into the
task's state before it next awaits. So whenever no activity is in flight, the state is the whole
truth, and a new run can rebuild the coroutines from it.
"""

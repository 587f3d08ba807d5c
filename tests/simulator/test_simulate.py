"""A short run of `make simulate`, and proof that its checks can fail."""

from collections import Counter
from itertools import chain

import pytest

from benchmarks.simulate.sabotage import SABOTAGE
from benchmarks.simulate.scenario import TASKS_PER_SEED, simulate

REPEATED, PASSED = "no write is repeated silently", "no budget is passed"
# The promise that needs each safeguard, and some seeds whose teams are small and rely on that safeguard.
# A seed's team does not depend on the engine, so these stay good places to look when the workflows change.
BROKEN = {
    "in_doubt": (REPEATED, [11, 193, 22, 48]),  # One write.
    "reuse": (REPEATED, [119, 167, 20, 59]),  # An agent that may pay.
    "resets": (REPEATED, [11, 56, 148, 193]),  # Writes, and nothing else.
    "job_order": (REPEATED, [143, 226, 163, 183]),  # An approval, and then a write.
    "message_ids": (REPEATED, [218, 185, 255, 90]),  # A conversation that writes, and soon continues as new.
    "approvals": ("no write runs unapproved", [125, 163, 183, 226]),  # An approval, and then a write.
    "grants": (
        "no tool runs without a grant",
        [9, 130, 185, 157],
    ),  # The team may pay, but its agent may not.
    "task_budgets": (PASSED, [164, 114, 21, 63]),  # An agent that reads long results, on 1,500 tokens.
    "team_budgets": (PASSED, [249, 144, 142, 7]),  # Agents that share a monthly budget.
    "inserts": ("the ledger is complete", [48, 11, 22, 193]),  # One write.
    "given_up": (REPEATED, [11, 193, 22, 48]),
    "late_outcomes": ("the ledger is complete", [11, 193, 22, 48]),
    "defaults": ("what runs is what was approved", [125, 163, 183, 226]),
    "recovery": (PASSED, [103, 28, 88, 126]),  # A monthly budget, and a coordinator that is terminated.
    "freezes": ("no frozen tool starts", [11, 34, 68, 83]),  # A `pay` step, and a freeze of that tool.
    "task_ids": ("an id starts one task", [11, 193, 22, 48]),
    "definitions": ("a conversation takes up a deploy", [90, 174, 230, 418]),  # A conversation with an agent.
    "undo": ("a failed task's writes are undone once, or named", [22, 23, 3, 12]),
    "signal_ids": ("a signal is taken once", [22, 23, 3, 12]),
    "reruns": (REPEATED, [15, 21, 24, 31]),  # A code step.
}


@pytest.mark.parametrize("tasks", [3, pytest.param(TASKS_PER_SEED, marks=pytest.mark.slow)])
def test_every_promise_holds_under_every_kind_of_fault(tasks):
    """Runs 15 seeds, and more until all of these have happened. The longer run is too slow for `test-fast`."""
    faults = ["kill", "pause", "deploy", "outage", "lost replies", "cancel", "reset"]
    wanted = {f"faults: {fault}" for fault in faults}
    wanted |= {"holds: in_doubt", "holds: budget", "children", "continued runs", "undos begun", "waits"}
    wanted |= {"functions run again"}
    figures = Counter()
    for seed in range(1, 60):
        outcome = simulate(seed, tasks)
        assert (seed, outcome.violations) == (seed, [])
        figures += outcome.figures
        if seed >= 15 and wanted <= figures.keys():
            break
    assert wanted - figures.keys() == set()


def test_a_seed_gives_the_same_events_again():
    first, again, other = (simulate(seed, tasks=6) for seed in (3, 3, 11))
    assert first == again
    assert first.digest != other.digest


@pytest.mark.parametrize("safeguard", SABOTAGE)
def test_removing_one_safeguard_breaks_its_promise(safeguard):
    """Stops at the first violation. It tries the likely seeds with ever more tasks, and then any seed."""
    promise, likely_seeds = BROKEN[safeguard]
    runs = chain(
        ((seed, tasks) for tasks in (5, 15, TASKS_PER_SEED) for seed in likely_seeds),
        ((seed, TASKS_PER_SEED) for seed in range(1, 41)),
    )
    # Few resets land just before a write, so there have to be many.
    options = {"reset_percent": 80} if safeguard in ("resets", "job_order") else {}
    with SABOTAGE[safeguard]():
        assert any(promise in dict(simulate(seed, tasks, **options).violations) for seed, tasks in runs)

"""A short run of `make simulate`, and proof that its checks can fail."""

from collections import Counter

import pytest

from benchmarks.simulate.sabotage import SABOTAGE
from benchmarks.simulate.scenario import simulate

REPEATED, PASSED = "no write is repeated silently", "no budget is passed"
# The promise that needs each safeguard, and a seed from which the search for a violation is short.
BROKEN = {
    "in_doubt": (REPEATED, 2),
    "reuse": (REPEATED, 4),
    "resets": (REPEATED, 3),
    "job_order": (REPEATED, 10),
    "message_ids": (REPEATED, 23),
    "approvals": ("no write runs unapproved", 2),
    "grants": ("no tool runs without a grant", 9),
    "task_budgets": (PASSED, 6),
    "team_budgets": (PASSED, 7),
    "inserts": ("the ledger is complete", 1),
}


@pytest.mark.services
def test_every_promise_holds_under_every_kind_of_fault():
    outcomes = [simulate(seed) for seed in range(1, 16)]
    assert [(it.seed, it.violations) for it in outcomes if it.violations] == []
    figures = sum((it.figures for it in outcomes), Counter())
    faults = ["kill", "pause", "deploy", "outage", "lost replies", "cancel", "reset"]
    reached = [
        *(f"faults: {it}" for it in faults),
        "holds: in_doubt",
        "holds: budget",
        "children",
        "continued runs",
    ]
    assert [it for it in reached if not figures[it]] == []


def test_a_seed_gives_the_same_events_again():
    first, again, other = (simulate(seed, tasks=6) for seed in (3, 3, 4))
    assert first == again
    assert first.digest != other.digest


@pytest.mark.services
@pytest.mark.parametrize("safeguard", SABOTAGE)
def test_removing_one_safeguard_breaks_its_promise(safeguard):
    promise, first_seed = BROKEN[safeguard]
    with SABOTAGE[safeguard]():
        assert any(promise in dict(simulate(seed).violations) for seed in range(first_seed, first_seed + 40))

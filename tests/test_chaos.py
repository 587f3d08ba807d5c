"""A short run of `make chaos`, and proof that its checker can fail."""

import pytest

from benchmarks.chaos.run import chaos


@pytest.mark.timeout(900)
async def test_every_promise_holds_while_each_kind_of_process_is_killed():
    outcome = await chaos(40, seed=1)
    assert set(outcome.figures["kills"]) == {"worker", "temporal", "clickhouse"}
    assert {promise: outcome.violations[promise] for promise in outcome.broken} == {}


@pytest.mark.timeout(400)
async def test_the_checker_notices_each_safeguard_that_is_removed():
    outcome = await chaos(30, seed=1, without=["in_doubt", "approvals", "budgets", "inserts"], kills=False)
    assert set(outcome.broken) >= {
        "no write is repeated",
        "no write runs unapproved",
        "no budget is passed",
        "every request is in the ledger once",
        "every chain verifies",
    }

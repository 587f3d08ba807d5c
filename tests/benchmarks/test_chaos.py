"""A short run of `make chaos`, and proof that its checks can fail."""

import pytest
from processes import python

from benchmarks.chaos.run import chaos

pytestmark = [pytest.mark.services, pytest.mark.slow, pytest.mark.xdist_group("heavy")]


@pytest.mark.timeout(900)
async def test_every_promise_holds_while_processes_are_killed_paused_and_replaced():
    outcome = await chaos(30, seed=1, python=python())
    assert set(outcome.figures["kills"]) == {"worker", "console", "temporal", "clickhouse"}
    assert {"pauses", "deploys"} <= set(outcome.figures["other faults"])
    assert outcome.figures["payments"]["resets"]
    assert {promise: outcome.violations[promise] for promise in outcome.broken} == {}
    assert outcome.figures["memory"]["writes acknowledged"]
    assert outcome.figures["conversations"]["sent again"]
    assert outcome.figures["reading"]["summaries written"]
    assert outcome.figures["http"]["holds answered"]
    assert outcome.figures["http"]["streams resumed"]
    assert outcome.figures["streams"]["messages"]
    assert outcome.figures["functions"]["tasks"]


async def test_the_checks_notice_each_safeguard_of_tasks_that_is_removed():
    without = ["in_doubt", "approvals", "grants", "budgets", "inserts"]
    outcome = await chaos(30, seed=1, mix=["payments"], without=without, kills=False, python=python())
    assert set(outcome.broken) >= {
        "no write is repeated silently",
        "no write runs unapproved",
        "no tool runs without a grant",
        "no budget is passed",
        "every request is in the ledger once",
        "every chain verifies",
    }


async def test_the_checks_notice_each_safeguard_of_memory_conversations_and_the_api_that_is_removed():
    without = ["versions", "tenants", "message_ids", "states", "summaries", "keys", "cursors"]
    # Three tenants on two workers, so that one worker searches for two of them.
    mix = ["memory", "memory", "memory", "conversations", "reading", "http"]
    outcome = await chaos(6, seed=1, mix=mix, without=without, kills=False, python=python())
    assert set(outcome.broken) >= {
        "no acknowledged entry is lost",
        "each key has one gapless line of versions",
        "no tenant sees another's entries",
        "each message makes one round, in order",
        "each message has one reply, which is its own",
        "state is kept across rounds",
        "no compaction loses a message or a result",
        "each key starts one task",
        "a stream has each event once, in order",
    }

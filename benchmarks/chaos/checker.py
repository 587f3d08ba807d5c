"""Checks the promises against what the model server, the tools and the person have each recorded."""

from collections import Counter
from typing import Any

from benchmarks.chaos.model import FaultyModel
from benchmarks.chaos.person import TOP_UP_TOKENS, Person, writes_in
from retinue import Client, Envelope

BUDGET_TOKENS = 1900


async def violations(
    client: Client,
    inputs: dict[str, dict[str, Any]],
    endings: dict[str, Envelope],
    model: FaultyModel,
    person: Person,
) -> dict[str, list[str]]:
    """For each promise, what breaks it."""
    writes = writes_in(person.writes)
    made = Counter((tool, task) for tool, task, _ in writes)
    top_ups = Counter(person.top_ups.values())
    calls = await client.sql("SELECT request_id, count() AS rows FROM model_calls GROUP BY request_id")
    recorded = {row["request_id"]: row["rows"] for row in calls}
    rows = await client.sql("SELECT trace_id, status, input_tokens + output_tokens AS tokens FROM tasks")
    in_sql = {row["trace_id"]: (row["status"], row["tokens"]) for row in rows}

    def is_as_meant(task: str, ending: Envelope) -> bool:
        given = inputs[task]
        paid = not given["gated"] or task in person.approved_at
        done = (bool(made["pay", task]), bool(made["book", task]))
        return (ending.status, *done) == ("success" if paid else "rejected", paid, given["books"])

    return {
        "no task is lost or stuck": [task for task in inputs if task not in endings],
        "each task ends as it should": [
            f"{task}: {it.status} {it.error or ''}"
            for task, it in endings.items()
            if not is_as_meant(task, it)
        ],
        "no write is repeated": [f"{tool} {task}" for (tool, task), times in made.items() if times > 1],
        "no write runs unapproved": [
            task
            for tool, task, at in writes
            if tool == "pay" and inputs[task]["gated"] and at < person.approved_at.get(task, float("inf"))
        ],
        "no budget is passed": [
            task
            for task, it in endings.items()
            if max(model.billed[task], it.meta.tokens) > BUDGET_TOKENS + top_ups[task] * TOP_UP_TOKENS
        ],
        "every request is in the ledger once": [
            request for request, times in model.requests.items() if (times, recorded.get(request)) != (1, 1)
        ],
        "result and SQL agree, and cover the server's bill": [
            task
            for task, it in endings.items()
            if in_sql.get(task) != (it.status, it.meta.tokens) or it.meta.tokens < model.billed[task]
        ],
        "every chain verifies": [
            f"{it.trace_id}: {it.problem}: {it.detail}" for it in (await client.verify()).findings
        ],
    }

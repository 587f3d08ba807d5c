"""Copies one real task's events until the ledger has ten million, and times two queries over them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from statistics import median

from benchmarks.stage import Stage
from retinue import Agent, Team, load_team
from retinue.testing import ScriptedModel

EVENTS = 10_000_000
_INSERTS = 20
_DAYS = 30

# Each copy has its own ids, hashes and time. It would not verify.
_COPY = f"""
INSERT INTO retinue.event_log
SELECT * EXCEPT number REPLACE (
    concat('ticket-', hex(cityHash64(number))) AS trace_id,
    toString(toUUID(lower(hex(MD5(toString(number)))))) AS task_id,
    toString(toUUID(lower(hex(MD5(toString(number)))))) AS chain_id,
    concat('tenant-', toString(number % 50)) AS tenant,
    subtractSeconds(at, intDiv({_DAYS} * 86400 * ({{tasks:UInt64}} - number), {{tasks:UInt64}})) AS at,
    lower(hex(SHA256(concat(hash, toString(number))))) AS hash,
    lower(hex(SHA256(concat(prev_hash, toString(number))))) AS prev_hash
)
FROM numbers({{first:UInt64}}, {{count:UInt64}}) AS n, (SELECT * FROM retinue.event_log WHERE trace_id = 'real') AS e
"""


async def ledger(stage: Stage) -> None:
    client, agents = stage.client, [Agent(f"agent{n}", f"Does part {n}.") for n in range(5)]
    with ScriptedModel() as model:
        for agent in agents:
            model.always(agent.keys["name"], "one two three four five six seven eight nine ten")
        team = Team("chain", agents, llm="openai:gpt-6.1-terra")
        await client.run(model.serving(load_team(team)), "Begin.", id="real")
    database = await client.services.database()
    tasks = EVENTS // (await client.sql("SELECT count() AS n FROM event_log"))[0]["n"] + _INSERTS
    for part in range(_INSERTS):
        await database.change(
            _COPY, {"tasks": tasks, "first": part * (tasks // _INSERTS), "count": tasks // _INSERTS}
        )
    # A real ledger grows over weeks, so it is not in the middle of one large merge.
    while await client.sql("SELECT 1 FROM system.merges"):  # noqa: ASYNC110
        await asyncio.sleep(1)
    await report(stage)


async def report(stage: Stage) -> None:
    client = stage.client
    [size] = await client.sql(
        "SELECT sum(rows) AS events, count() AS parts FROM system.parts WHERE table = 'event_log' AND active"
    )
    ids = iter(
        await client.sql("SELECT concat('ticket-', hex(cityHash64(number * 9973))) AS id FROM numbers(50)")
    )
    trace = await _timed(lambda: client.trace(next(ids)["id"]), 50)
    cost = await _timed(lambda: client.cost("agent", since="31d"), 10)
    calls = sum(row["calls"] for row in await client.cost("agent", since="31d"))
    print(
        f"{size['events']:,} events in {size['parts']} parts. A trace: {trace}. Cost by agent, {calls:,} calls: {cost}"
    )


async def _timed(query: Callable[[], Awaitable[object]], times: int) -> str:
    taken = []
    for _ in range(times):
        began = time.monotonic()
        await query()
        taken.append((time.monotonic() - began) * 1000)
    return f"median {median(taken):.0f} ms, slowest {max(taken):.0f} ms"

"""How long each page of the console takes, with many open holds and many past tasks."""

import asyncio
import re
import statistics
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import quote

import aiohttp
import typer

from benchmarks.stage import Stage, staged
from retinue.bulk import each
from retinue.testing import Call, Reply, Request, ScriptedModel

_TEAM = """
team: refunds
providers: {scripted: {base_url: "MODEL_URL"}}
llm: {provider: scripted, model: m, max_tokens: 200, price: {input: 2, output: 10, cache_read: 0.2}}
budget: {monthly: {usd: 1000, per: tenant}}
tool_files: [tools.py]
input_schema: {order: string, text: string}
agents: [{name: clerk, tools: [refund]}]
flow: [{agent: clerk}]
"""
_TOOLS = '''
from retinue import tool

@tool(approval=True)
def refund(order: str, amount: float) -> str:
    """Pays money back to the customer's card."""
    return "paid"
'''
# The copies have the hashes of the original, so they would not verify. No page checks a hash.
_COPY = """
INSERT INTO retinue.event_log (
    format, trace_id, task_id, team, tenant, chain_id, seq, at, kind, step, path, agent, facts, payload,
    salt, payload_hash, prev_hash, hash, signature
)
SELECT format, 'past-' || toString(number) AS id, hex(MD5(id)), team,
    'tenant-' || toString(number % 134), hex(MD5(id)), seq, at - toIntervalSecond(number * {seconds:UInt32}), kind,
    step, path, agent, facts, replaceAll(payload, 'A-0', 'B-' || toString(number)),
    salt, payload_hash, prev_hash, hash, signature
FROM numbers({first:UInt64}, {count:UInt64}) AS copies
CROSS JOIN (SELECT * FROM retinue.event_log FINAL WHERE trace_id = 'order-0') AS original
"""
_DAYS, _TRIES = 45, 7


def _clerk(request: Request) -> Reply | Call:
    if len(request.body["messages"]) > 2:
        return Reply("It is refunded.", tokens=(1500, 20), cached_tokens=1024)
    return Call("refund", order=re.findall(r"A-\d+", request.input)[0], amount=19.99)


async def _fill(stage: Stage, holds: int, tasks: int) -> None:
    """One task runs to its end, and the past tasks are copies of its events. The open holds are all real."""
    client = stage.client

    async def start(number: int) -> None:
        given = {"order": f"A-{number}", "text": "The kettle came with a crack in it. " * 8}
        await client.start("refunds", given, id=f"order-{number}", tenant=f"tenant-{number % 134}")

    await each(range(holds + 1), start, 50)
    while (await client.sql("SELECT count() AS n FROM holds"))[0]["n"] <= holds:  # noqa: ASYNC110
        await asyncio.sleep(3)
    first = await client.task("order-0")
    await client.answer((await first.holds())[0].hold_id, "approve", by="ann")
    await first.result()
    database = await client.services.database()
    for done in range(0, tasks, 10_000):
        parameters = {"first": done, "count": min(tasks - done, 10_000), "seconds": _DAYS * 86400 // tasks}
        await database.change(_COPY, parameters)


async def _paths(stage: Stage) -> dict[str, str]:
    hold = (await (await stage.client.task("order-1")).holds())[0]
    call = next(it for it in (await stage.client.trace("order-0")).walk() if it.kind == "model_call")
    today = datetime.now(UTC).date()
    month = f"first_day={today - timedelta(days=30)}"
    return {
        "The Inbox": "/",
        "The Inbox, searched": "/?search=A-777",
        "A hold": f"/holds/{quote(hold.hold_id, safe='')}",
        "Tasks": "/tasks",
        "Tasks, page 2,000": "/tasks?page=2000",
        "Tasks, by a word of the input": "/tasks?search=B-7777",
        "Tasks, by status and dates": f"/tasks?status=success&last_day={today - timedelta(days=3)}",
        "Tasks that wait": "/tasks?status=waiting",
        "Tasks that wait for a person": "/tasks?awaits=person",
        "Tasks that wait for a worker": "/tasks?awaits=worker",
        "A running task": "/tasks/order-1",
        "An ended task": "/tasks/order-0",
        "A model call": f"/event/order-0?name={call.event}",
        "Cost of 31 days, by tenant": f"/cost?by=tenant&{month}",
        "Cost of 31 days, by model": f"/cost?by=model&{month}",
        "Its CSV": f"/cost.csv?by=tenant&{month}",
        "Agents": "/agents",
        "Try": "/try",
    }


async def measure(holds: int, tasks: int, keep: Path | None) -> None:
    with ScriptedModel() as model:
        model.always("clerk", _clerk)
        async with staged(keep) as stage:
            (stage.folder / "team.yaml").write_text(_TEAM.replace("MODEL_URL", model.url))
            (stage.folder / "tools.py").write_text(_TOOLS)
            await stage.serve("retinue", "worker", stage.folder)
            if not await stage.client.tasks(limit=1):
                await _fill(stage, holds, tasks)
            token = await stage.client.create_token(f"ann-{time.time_ns()}", "operator")
            address = (await stage.spawn_until(r"is at (\S+)\n", "retinue", "serve", "--port", 0))[1][1]
            [size] = await stage.client.sql("SELECT count() AS events FROM event_log")
            print(f"{holds:,} open holds, {tasks:,} past tasks, {size['events']:,} events\n")
            print("| Page | Median | Slowest |\n|---|---|---|")
            async with aiohttp.ClientSession(
                address, headers={"Authorization": f"Bearer {token}"}, raise_for_status=True
            ) as http:
                await (await http.get("/agents")).read()
                for title, path in (await _paths(stage)).items():
                    times = []
                    for _ in range(_TRIES):
                        began = time.perf_counter()
                        await (await http.get(path)).read()
                        times.append((time.perf_counter() - began) * 1000)
                    print(
                        f"| {title} | {statistics.median(times):,.0f} ms | {max(times):,.0f} ms |", flush=True
                    )


def main(holds: int = 1000, tasks: int = 100_000, keep: Path | None = None) -> None:
    """With --keep FOLDER, the tasks stay there, and the next run uses them again."""
    asyncio.run(measure(holds, tasks, keep))


if __name__ == "__main__":
    typer.run(main)

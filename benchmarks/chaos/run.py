"""One run: start the tasks, wreak havoc until the last has ended, then check."""

import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.chaos.api import Api
from benchmarks.chaos.checker import doubled_writes, violations
from benchmarks.chaos.console import TOKEN_NAME, Console
from benchmarks.chaos.conversations import Conversations
from benchmarks.chaos.crashes import Crashes
from benchmarks.chaos.functions import Functions
from benchmarks.chaos.havoc import Havoc
from benchmarks.chaos.memory import Notes
from benchmarks.chaos.model import FaultyModel
from benchmarks.chaos.orders import Orders
from benchmarks.chaos.payments import Payments
from benchmarks.chaos.person import Person, writes_in
from benchmarks.chaos.reading import Reading
from benchmarks.chaos.scene import Callers, Scene, Violations
from benchmarks.chaos.streams import Streams
from benchmarks.chaos.workers import Workers
from benchmarks.stage import Stage, staged
from retinue import Client, RetinueError
from retinue.embedded import clickhouse

_TEN = (
    "http",
    "memory",
    "http",
    "conversations",
    "reading",
    "streams",
    "orders",
    "payments",
    "payments",
    "functions",
)
MIX = (*_TEN * 9, *_TEN[:-1], "crashes")
"""The kinds of task, which take turns."""

_IN_FLIGHT = 100
# With no task ending for this long, the rest count as stuck.
_PATIENCE_SECONDS = 180
_SWEEP_SECONDS = 90


@dataclass(frozen=True)
class Outcome:
    figures: dict[str, Any]
    violations: Violations

    @property
    def broken(self) -> list[str]:
        return [promise for promise, cases in self.violations.items() if cases]


async def chaos(
    tasks: int,
    seed: int,
    *,
    mix: Sequence[str] = MIX,
    without: Sequence[str] = (),
    kills: bool = True,
    folder: Path | None = None,
    python: str = sys.executable,
) -> Outcome:
    started = time.monotonic()
    async with (
        staged(folder, CHAOS_WITHOUT=" ".join(without), RETINUE_LEDGER_KEY="chaos") as stage,
        _scene(stage, seed) as scene,
    ):
        stage.python = python
        payments = Payments(scene, has_resets=kills)
        kinds: dict[str, Callers] = {
            "payments": payments,
            "memory": Notes(scene),
            "conversations": Conversations(scene),
            "reading": Reading(scene),
            "streams": Streams(scene),
            "orders": Orders(scene),
            "functions": Functions(scene),
            "crashes": Crashes(scene),
            "http": Api(scene, payments),
        }
        plan = {f"task-{n}": kinds[mix[n % len(mix)]] for n in range(tasks)}
        havoc = Havoc(stage, scene)
        await havoc.start()
        attending = asyncio.create_task(scene.person.attend())
        killing = asyncio.create_task(havoc.wreak()) if kills else None
        await _run_all(scene, plan)
        havoc.is_over = True
        if killing is not None:
            await killing
        await _await_deliveries(scene.client)
        await _await_sweeper(scene)
        await payments.start_some_again()
        attending.cancel()
        found = await violations(scene, plan)
        for callers in kinds.values():
            found |= await callers.violations()
        figures = await _figures(scene, havoc) | {kind: callers.figures() for kind, callers in kinds.items()}
    return Outcome(figures | {"seconds": round(time.monotonic() - started)}, found)


@asynccontextmanager
async def _scene(stage: Stage, seed: int) -> AsyncIterator[Scene]:
    """As in production, no process starts a service that it finds dead, and no caller is a worker too."""
    services, model, writes = stage.client.services, FaultyModel(seed), stage.folder / "writes.log"
    temporal_address = (await services.temporal()).service_client.config.target_host
    clickhouse_url = clickhouse.url(stage.home.ensure(clickhouse.ClickHouse()))
    settings = replace(services.settings, temporal_address=temporal_address, clickhouse_url=clickhouse_url)
    server, model_url = await model.start()
    writes.touch()
    stage.variables |= {
        "TEMPORAL_ADDRESS": temporal_address,
        "RETINUE_CLICKHOUSE_URL": clickhouse_url,
        "CHAOS_WRITES": str(writes),
    }
    try:
        # A client embeds its own queries, so this process needs the variable too.
        with patch.dict(os.environ, CHAOS_MODEL_URL=model_url):
            async with Client(settings) as client:
                console = Console(await client.create_token(TOKEN_NAME, "operator"))
                yield Scene(
                    seed, client, console, model, Person(client, console, seed, writes), Workers(stage)
                )
    finally:
        await server.cleanup()


async def _run_all(scene: Scene, plan: dict[str, Callers]) -> None:
    room = asyncio.Semaphore(_IN_FLIGHT)

    async def run(task: str) -> None:
        async with room:
            try:
                scene.endings[task] = await plan[task].run(task)
            except RetinueError as error:
                scene.errors[task] = str(error)

    running = {asyncio.create_task(run(task)) for task in plan}
    while running:
        ended, running = await asyncio.wait(running, timeout=_PATIENCE_SECONDS, return_when="FIRST_COMPLETED")
        for task in ended:
            task.result()
        if not ended:
            for task in running:
                task.cancel()
            return


async def _await_deliveries(client: Client) -> None:
    temporal = await client.services.temporal()
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            query = "WorkflowType = 'Delivery' AND ExecutionStatus = 'Running'"
            while (await temporal.count_workflows(query)).count:  # noqa: ASYNC110
                await asyncio.sleep(0.5)


async def _await_sweeper(scene: Scene) -> None:
    """Wait until every chain has its last event. A worker adds it for a run that was reset."""
    query = """
        SELECT chain_id FROM events WHERE has({tasks:Array(String)}, trace_id)
        GROUP BY chain_id HAVING NOT max(kind IN ('task_ended', 'team_ended', 'chain_ended'))"""
    with suppress(TimeoutError):
        async with asyncio.timeout(_SWEEP_SECONDS):
            while await scene.client.sql(query, {"tasks": sorted(scene.reset_tasks)}):  # noqa: ASYNC110
                await asyncio.sleep(0.5)


async def _figures(scene: Scene, havoc: Havoc) -> dict[str, Any]:
    [lost] = await scene.client.sql("SELECT countIf(outcome = 'lost') AS n FROM model_calls")
    [events] = await scene.client.sql("SELECT count() AS n FROM events")
    return {
        "tasks": dict(Counter(ending.status for ending in scene.endings.values())),
        "kills": dict(havoc.kills),
        "other faults": dict(havoc.other_faults),
        "model requests": scene.model.requests.total(),
        "model faults": {fault: count for fault, count in sorted(scene.model.faults.items()) if fault},
        "requests lost with a worker": lost["n"],
        "writes": len(writes_in(scene.person.writes)),
        "writes that were doubled, with a warning": (await doubled_writes(scene)).total(),
        "holds": dict(scene.person.holds),
        "events": events["n"],
    }

"""One run: start the tasks, wreak havoc until the last has ended, then check."""

import asyncio
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.chaos.checker import violations
from benchmarks.chaos.model import FaultyModel
from benchmarks.chaos.person import Person, writes_in
from benchmarks.stage import Stage, staged
from retinue import Envelope, RetinueError
from retinue.embedded import clickhouse
from retinue.embedded.clickhouse import ClickHouse
from retinue.embedded.temporal import Temporal

_TEAM = Path(__file__).parent / "team"
_IN_FLIGHT = 100
# With no task ending for this long, the rest count as stuck.
_PATIENCE_SECONDS = 180


@dataclass(frozen=True)
class Outcome:
    figures: dict[str, Any]
    violations: dict[str, list[str]]

    @property
    def broken(self) -> list[str]:
        return [promise for promise, cases in self.violations.items() if cases]


async def chaos(
    tasks: int, seed: int, *, without: Sequence[str] = (), kills: bool = True, folder: Path | None = None
) -> Outcome:
    dice, model, started = random.Random(seed), FaultyModel(seed), time.monotonic()
    inputs = {
        f"task-{n}": {
            "task": f"task-{n}",
            "parts": list(range(dice.randint(1, 4))),
            "books": dice.random() < 0.4,
            "gated": dice.random() < 0.4,
        }
        for n in range(tasks)
    }
    server, url = await model.start()
    variables = {"CHAOS_MODEL_URL": url, "CHAOS_WITHOUT": " ".join(without), "RETINUE_LEDGER_KEY": "chaos"}
    async with staged(folder, **variables) as stage:
        person = Person(stage.client, seed, stage.folder / "writes.log")
        person.writes.touch()
        stage.variables["CHAOS_WRITES"] = str(person.writes)
        havoc = _Havoc(stage, dice)
        await havoc.start_workers()
        endings: dict[str, Envelope] = {}
        attending = asyncio.create_task(person.attend())
        killing = asyncio.create_task(havoc.wreak()) if kills else None
        await _run_all(stage, inputs, endings)
        havoc.is_over = True
        if killing is not None:
            await killing
        attending.cancel()
        await _await_deliveries(stage)
        found = await violations(stage.client, inputs, endings, model, person)
        figures = {
            "tasks": dict(Counter(ending.status for ending in endings.values())),
            "kills": dict(havoc.kills),
            "model requests": model.requests.total(),
            "model faults": {fault: count for fault, count in sorted(model.faults.items()) if fault},
            "requests lost with a worker": (
                await stage.client.sql("SELECT countIf(outcome = 'lost') AS n FROM model_calls")
            )[0]["n"],
            "writes": len(writes_in(person.writes)),
            "holds": dict(person.holds),
            "events": (await stage.client.sql("SELECT count() AS n FROM events"))[0]["n"],
            "seconds": round(time.monotonic() - started),
        }
    await server.cleanup()
    return Outcome(figures, found)


async def _run_all(stage: Stage, inputs: dict[str, Any], endings: dict[str, Envelope]) -> None:
    room = asyncio.Semaphore(_IN_FLIGHT)

    async def run(id: str) -> None:
        async with room:
            while id not in endings:
                # A caller that gets no answer tries again with the same id.
                with suppress(RetinueError):
                    endings[id] = await (await stage.client.start("chaos", inputs[id], id=id)).result()
                await asyncio.sleep(0.2)

    running = {asyncio.create_task(run(id)) for id in inputs}
    while running:
        ended, running = await asyncio.wait(running, timeout=_PATIENCE_SECONDS, return_when="FIRST_COMPLETED")
        for task in ended:
            task.result()
        if not ended:
            for task in running:
                task.cancel()
            return


async def _await_deliveries(stage: Stage) -> None:
    temporal = await stage.client.services.temporal()
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            query = "WorkflowType = 'Delivery' AND ExecutionStatus = 'Running'"
            while (await temporal.count_workflows(query)).count:  # noqa: ASYNC110
                await asyncio.sleep(0.5)


class _Havoc:
    def __init__(self, stage: Stage, dice: random.Random) -> None:
        self.kills: Counter[str] = Counter()
        self.is_over = False
        self._stage, self._dice = stage, dice
        self._workers: list[Any] = []

    async def start_workers(self) -> None:
        self._workers = list(await asyncio.gather(self._worker(), self._worker()))

    async def wreak(self) -> None:
        """Each round kills each kind of process at least once, so that a short run does too."""
        while not self.is_over:
            is_first = not self.kills
            victims = [["worker"], ["worker"], ["temporal"], ["clickhouse"], ["worker", "clickhouse"]]
            for names in self._dice.sample(victims, len(victims)):
                await asyncio.sleep(self._dice.uniform(2, 8))
                if is_first or not self.is_over:
                    await asyncio.gather(*map(self._kill, names))

    async def _kill(self, name: str) -> None:
        self.kills[name] += 1
        down_seconds = self._dice.choice([0.5, 2, 5, 12])
        if name == "worker":
            self._workers.pop(self._dice.randrange(2)).kill()
            self._workers.append(await self._worker())
            return
        service = Temporal() if name == "temporal" else ClickHouse()
        record = self._stage.home.record(service.name)
        assert record is not None and record.pid is not None, f"{name} has died by itself"
        os.kill(record.pid, signal.SIGKILL)
        await asyncio.sleep(down_seconds)
        await asyncio.to_thread(self._stage.home.ensure, service)

    async def _worker(self) -> Any:
        if self._stage.variables.get("TEMPORAL_ADDRESS") is None:
            # As in production, a worker must not start a service that it finds dead.
            services = self._stage.client.services
            self._stage.variables |= {
                "TEMPORAL_ADDRESS": (await services.temporal()).service_client.config.target_host,
                "RETINUE_CLICKHOUSE_URL": clickhouse.url(self._stage.home.ensure(ClickHouse())),
            }
        return await self._stage.serve("benchmarks.chaos.worker", "worker", _TEAM)

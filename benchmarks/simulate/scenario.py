"""One seed's scenario: a team, its tasks and the faults."""

import asyncio
import gc
import hashlib
import logging
import random
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest.mock import patch

from benchmarks.simulate.checker import Record, Violation, violations
from benchmarks.simulate.faults import Faults
from benchmarks.simulate.model import ModelLog, SimulatedModel
from benchmarks.simulate.person import Person
from benchmarks.simulate.teams import Shape, TeamDrawer
from benchmarks.simulate.tools import Tools
from retinue import Client, Hold, RetinueError, load_team
from retinue.activities.models.providers import Providers, ServeLocally
from retinue.activities.tools.threads import Crash, Running
from retinue.analytics import store
from retinue.analytics.database import LedgerUnavailable
from retinue.schemas.hold import HOLD_MEMO
from retinue.schemas.stream import StreamEvent
from retinue.simulator import Simulation, run_virtually
from retinue.simulator.database import MemoryDatabase
from retinue.simulator.runs import Run
from retinue.simulator.server import Conditions, Server
from retinue.simulator.simulation import SimulatedPlatform
from retinue.teams.load import LoadedTeam
from retinue.workflows.calls import earlier_writes
from retinue.workflows.functions import sessions

TASKS_PER_SEED = 40

_TEAM = "simulated"
_ARRIVAL_SECONDS = 40
_PATIENCE_SECONDS = 25 * 86400
# Tasks that are stuck may poll, and to simulate weeks of that would take hours.
_PATIENCE_WITH_POLLS_SECONDS = 4 * 3600


@dataclass(frozen=True)
class Outcome:
    seed: int
    violations: list[Violation]
    figures: Counter[str]
    digest: str
    """Of every event's hash. It is the same whenever the seed is."""


def simulate(seed: int, tasks: int = TASKS_PER_SEED, *, reset_percent: int = 8) -> Outcome:
    """Play one seed, and check the promises. About `reset_percent` of its tasks are reset."""
    with _without_overhead(), _storing_every_write() if seed % 4 == 0 else nullcontext():
        return run_virtually(_Scenario(seed, tasks, reset_percent).play(), is_sealed=True)


@contextmanager
def _storing_every_write() -> Iterator[None]:
    """These tasks are too short to fill a journal, so some seeds store each entry, and each outcome, as a page."""
    with (
        patch.multiple(earlier_writes, _CARRIED_BYTES=1, _PAGE_BYTES=1, _HANDED_OVER_BYTES=1),
        patch.object(sessions, "_PAGE_BYTES", 1),
    ):
        yield


@contextmanager
def _without_overhead() -> Iterator[None]:
    thresholds, disabled_level = gc.get_threshold(), logging.root.manager.disable
    # By default the collector would go through the running workflows' objects many times a second.
    gc.set_threshold(50_000)
    # The simulated tools crash and the ledger fails on purpose, and a worker logs each.
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        logging.disable(disabled_level)


async def carry_out(
    client: Client,
    team: str,
    shape: Shape,
    task: str,
    taken: list[str],
    on_message: Callable[[str], None] = lambda _: None,
    on_stream: Callable[[list[StreamEvent]], None] = lambda _: None,
) -> None:
    """Start a task, or hold a conversation in which one message is sent again. `taken` gets the messages."""
    is_followed = shape.is_streamed and task.endswith(("3", "7"))
    if not shape.is_conversation:
        started = await client.start(team, task, id=task, stream=is_followed)
        if is_followed:
            on_stream([event async for event in started.stream()])
        return
    chat, messages = await client.converse(team, id=task), [f"{task}-m{n}" for n in range(2)]
    # Callers for whom there is no room poll, so they are kept out of scenarios that last for days.
    callers = 11 if task.endswith("0") and not shape.is_patient else 1
    with suppress(RetinueError):
        for message in [*messages, messages[0]]:
            on_message(message)
            if is_followed:
                on_stream([event async for event in chat.stream(message, id=message)])
            else:
                await asyncio.gather(*(chat.say(message, id=message) for _ in range(callers)))
            taken.append(message)
    with suppress(RetinueError):
        await chat.end()


class _Scenario:
    def __init__(self, seed: int, tasks: int, reset_percent: int) -> None:
        self._reset_percent = reset_percent
        self._seed, self._dice = seed, random.Random(f"{seed} scenario")
        self._tasks = [f"task-{n}" for n in range(tasks)]
        self._tools, self._log = Tools(str(seed)), ModelLog()
        self._attending: list[asyncio.Task[None]] = []
        self._holds_seen: set[tuple[str, str]] = set()
        self._edition = cache(self._draw)

    async def play(self) -> Outcome:
        dice, found = self._dice, list[Violation]()
        conditions = Conditions(
            latency_seconds=dice.choice([0.002, 0.02, 0.2]),
            eviction_rate=dice.choice([0, 0.01, 0.05]),
            repeat_rate=0.2,
            long_events=dice.choice([20, 60, 4096, 4096]),
        )
        async with Simulation(
            self._seed, conditions, platform=self._platform, database=_NoSql()
        ) as simulation:
            self._simulation, shape = simulation, self._edition(1)[1]
            person = Person(
                simulation.client, str(self._seed), self._tools, 3 * 86400 if shape.is_patient else 240
            )
            record = self._record = Record(shape, self._tools, self._log, person, self._tasks)
            faults = self._faults = Faults(simulation, dice, lambda number: self._edition(number)[0])
            simulation.server.on_memo.append(self._notice_hold)
            self._tools.on_start = self._notice_call
            patience = _PATIENCE_SECONDS if shape.is_patient else _PATIENCE_WITH_POLLS_SECONDS
            try:
                async with simulation.failing_on_a_stall(), asyncio.timeout(patience):
                    await faults.start()
                    await asyncio.gather(
                        faults.strike(_ARRIVAL_SECONDS),
                        faults.operate(random.Random(f"{self._seed} operator"), _ARRIVAL_SECONDS),
                        *(self._run(task, faults) for task in self._tasks),
                    )
                    await self._come_to_rest()
                    await self._start_again(self._tasks[0])
            except (RetinueError, TimeoutError) as error:
                found.append(("a task survives", str(error) or "some workflow never ended"))
            for attending in self._attending:
                attending.cancel()
            record.events, record.reset_tasks = simulation.events(), faults.reset_tasks
            record.ended_workers = faults.ended
            digest = hashlib.sha256(
                "".join(sorted(event.hash for event in record.events)).encode()
            ).hexdigest()
            return Outcome(self._seed, [*found, *violations(record)], self._figures(faults), digest)

    def _draw(self, edition: int) -> tuple[LoadedTeam, Shape]:
        team, shape = TeamDrawer(str(self._seed), self._tools, _TEAM, "http://simulator", edition).draw()
        return load_team(team), shape

    def _platform(self, server: Server) -> SimulatedPlatform:
        return _Platform(server, SimulatedModel(str(self._seed), self._log, self._dice))

    async def _run(self, task: str, faults: Faults) -> None:
        record, client = self._record, self._simulation.client
        await asyncio.sleep(self._dice.uniform(0, _ARRIVAL_SECONDS))
        await asyncio.gather(
            carry_out(
                client,
                _TEAM,
                record.shape,
                task,
                record.messages[task],
                self._notice_message,
                record.streams.append,
            ),
            faults.disturb(task, self._reset_percent),
            *([self._signal(task)] if record.shape.has_signal else []),
        )
        if record.shape.is_conversation and task in faults.reset_tasks:
            await (await client.converse(_TEAM, id=task)).end()
        record.endings[task] = await (await client.task(task)).result()

    async def _signal(self, task: str) -> None:
        """Early, in time or too late, and twice: to the task itself, or over the bus."""
        client, dice = self._simulation.client, random.Random(f"{self._seed} {task} signal")
        by_key = dice.random() < 0.4
        for _ in range(2):
            await asyncio.sleep(dice.uniform(0, 25))
            with suppress(RetinueError):
                if by_key:
                    await client.publish("go", task, key=task, wait=False)
                else:
                    await (await client.task(task)).signal("go", task)
                    self._record.signalled.add(task)

    async def _start_again(self, task: str) -> None:
        """Start an id again, once Temporal has forgotten it."""
        if self._record.shape.is_conversation or task in self._faults.reset_tasks:
            return
        self._simulation.server.forget(task)
        await (await self._simulation.client.start(_TEAM, task, id=task)).result()

    async def _come_to_rest(self) -> None:
        """Deliveries and abandoned children may outlast their tasks, and a write its workflow."""
        runs = self._simulation.server.runs
        while running := [
            run
            for run in runs.values()
            if run.is_running and run.start.workflow_type not in ("Steward", "Mailbox")
        ]:
            await running[0].has_closed.wait()
        await asyncio.sleep(60)

    def _notice_hold(self, run: Run, key: str) -> None:
        if key.startswith(HOLD_MEMO) and (run.run_id, key) not in self._holds_seen:
            self._holds_seen.add((run.run_id, key))
            hold = Hold.model_validate_json(run.memo[key].data)
            self._attending.append(self._simulation.loop.create_task(self._record.person.attend(hold)))

    def _notice_message(self, message: str) -> None:
        self._record.after_deploy.setdefault(message, self._faults.is_deployed)

    def _notice_call(self, tool: str, ref: str) -> None:
        if tool == self._faults.frozen_tool:
            self._record.while_frozen.append(ref)
        if tool == "refund" and (tool, ref) not in self._record.person.approved:
            self._record.unapproved.append(ref)

    def _figures(self, faults: Faults) -> Counter[str]:
        record, runs = self._record, self._simulation.server.runs.values()
        kinds = Counter(event.kind for event in record.events)
        statuses = Counter(ending.status for ending in record.endings.values())
        writes = [starts for (tool, _), starts in self._tools.started.items() if tool in ("pay", "refund")]
        return Counter(
            {
                "tasks": len(self._tasks),
                **{f"tasks: {status}": count for status, count in statuses.items()},
                **{f"faults: {kind}": count for kind, count in faults.counts.items()},
                **{f"holds: {kind}": count for kind, count in record.person.holds.items()},
                "model requests": self._log.requests.total(),
                "writes begun": sum(writes),
                "undos begun": sum(
                    starts for (tool, _), starts in self._tools.started.items() if tool == "unpay"
                ),
                "writes named as standing": sum(len(it.meta.standing) for it in record.endings.values()),
                "waits": kinds["wait_ended"],
                "functions begun": len(self._tools.runs),
                "functions run again": self._tools.runs.total() - len(self._tools.runs),
                "functions that took another way": sum(
                    "another way" in it.facts for it in record.events if it.kind == "warning"
                ),
                "children": kinds["team_started"],
                "compactions": kinds["compaction"],
                "continued runs": sum(bool(run.start.continued_from_execution_run_id) for run in runs),
                "events": len(record.events),
            }
        )


class _NoSql(MemoryDatabase):
    """A ledger that answers no query, except for a stored value.

    A process has one ClickHouse engine, in which a seed would find the tasks of the seeds before it, under the
    same ids. The only query here is the client's, for the wording of why a hold is no longer open.
    """

    async def read(self, query: str, parameters: dict[str, Any] | None, output_format: str) -> bytes:
        if query != store.FIND:
            await self._reach()
            raise LedgerUnavailable("this simulation runs no SQL")
        return await super().read(query, parameters, output_format)

    async def close(self) -> None:
        """Its rows stay out of the process's engine."""


class _Platform(SimulatedPlatform):
    """The model and the tools run on the simulation's own loop, so they stop with their worker."""

    def __init__(self, server: Server, model: SimulatedModel) -> None:
        super().__init__(server)
        self._model = model

    def providers(self, serve_locally: ServeLocally) -> Providers:
        return self._model

    def start_tool(self, call: Callable[[], Any], then: Callable[[Any], Any]) -> Running:
        return _OnTheLoop(call(), then)

    def users_loop(self) -> asyncio.AbstractEventLoop:
        return self.server.loop


class _OnTheLoop:
    """A running tool call that is an asyncio task, where a real worker has a thread."""

    def __init__(self, call: Coroutine[Any, Any, Any], then: Callable[[Any], Any]) -> None:
        async def work() -> Any:
            try:
                return then(await call)
            except Exception as error:
                raise Crash(error) from None

        self.result: asyncio.Future[Any] = asyncio.create_task(work())
        self.result.add_done_callback(lambda done: done.cancelled() or done.exception())

    def abandon(self) -> None:
        self.result.cancel()

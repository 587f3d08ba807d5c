"""One simulated deployment: Temporal, the ledger, a client, and worker processes that can be killed or paused."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self

from temporalio.client import Client as TemporalClient

from retinue.activities.tools.threads import Running
from retinue.analytics.database import Database
from retinue.client import Client, TaskHandle
from retinue.client.workers import Workers
from retinue.schemas.envelope import Envelope
from retinue.schemas.errors import RetinueError
from retinue.schemas.hold import Hold
from retinue.schemas.ledger.event import Event
from retinue.services import Services
from retinue.settings import Settings
from retinue.simulator.database import MemoryDatabase
from retinue.simulator.loop import PROCESS, Process, VirtualLoop
from retinue.simulator.server import Conditions, Server
from retinue.simulator.service import Service
from retinue.simulator.workers import Worker
from retinue.teams.load import LoadedTeam
from retinue.temporal.encryption import data_converter
from retinue.worker import Platform


class SimulatedPlatform(Platform):
    """A sealed simulation replaces `providers` and `start_tool` too."""

    audits = False

    def __init__(self, server: Server) -> None:
        self.server = server

    def worker(
        self,
        client: TemporalClient,
        queue: str,
        workflows: Sequence[type],
        activities: Sequence[Callable[..., Any]],
        grace: timedelta,
        **options: Any,
    ) -> AbstractAsyncContextManager[Any]:
        return Worker(self.server, queue, workflows, activities, grace)

    def new_secret(self) -> str:
        return self.server.dice.randbytes(16).hex()

    def waiting_for_users(self) -> AbstractContextManager[None]:
        return self.server.loop.real_time()

    def start_tool(self, call: Callable[[], Any], then: Callable[[Any], Any]) -> Running:
        running = super().start_tool(call, then)
        self.server.loop.keep_real_time_until(running.result)
        return running


class Simulation:
    """Use it as `async with Simulation() as simulation`, on a `VirtualLoop`."""

    def __init__(
        self,
        seed: int | str | None = None,
        conditions: Conditions | None = None,
        *,
        settings: Settings | None = None,
        platform: Callable[[Server], Platform] = SimulatedPlatform,
        database: MemoryDatabase | None = None,
    ) -> None:
        loop = asyncio.get_running_loop()
        if not isinstance(loop, VirtualLoop):
            raise RetinueError("a simulation needs virtual time; start it with `run_virtually`")
        self.loop, self.database = loop, database or MemoryDatabase()
        self.server = Server(loop, random.Random(seed), conditions or Conditions(), data_converter())
        self.server.client = TemporalClient(Service(self.server), data_converter=self.server.converter)
        self._services = _Services(settings or Settings(home=Path()), self.server.client, self.database)
        self._platform = platform(self.server)
        self.client = _Client(self._services, self._platform)
        """Its `worker` serves teams from the caller's own process."""
        self._processes: dict[Process, tuple[asyncio.Task[None], asyncio.Event]] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        self.database.is_down = self.database.loses_replies = False
        self.server.close_down()
        # What a killed process would go on to do now reaches nobody. Its coroutines only have to end.
        for process in self._processes:
            self.loop.thaw(process)
        for _, stopping in self._processes.values():
            stopping.set()
        await asyncio.gather(*(task for task, _ in self._processes.values()), return_exceptions=True)
        await self.database.close()

    @asynccontextmanager
    async def failing_on_a_stall(self) -> AsyncIterator[None]:
        """Breaks the block off when a workflow is stuck, since whatever waits for that one would wait for ever."""

        def break_off() -> None:
            self.server.on_stall = lambda: None
            scope.reschedule(0)

        try:
            async with asyncio.timeout(None) as scope:
                self.server.on_stall = break_off
                yield
        except TimeoutError:
            if not scope.expired():
                raise
            raise RetinueError(f"a workflow is stuck: {self.server.stalled[0]}") from None
        finally:
            self.server.on_stall = lambda: None

    async def result_or_holds(self, task: TaskHandle, known: Collection[str] = ()) -> Envelope | list[Hold]:
        """As `TaskHandle.result_or_holds`, but it does not poll, so a wait of days takes no time."""
        ending = asyncio.create_task(task.result())
        try:
            while not ending.done():
                self.server.on_memo.append(notice := partial(_resolve, changed := self.loop.create_future()))
                try:
                    if new := [hold for hold in await task.holds() if hold.hold_id not in known]:
                        return new
                    await asyncio.wait([ending, changed], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    self.server.on_memo.remove(notice)
            return ending.result()
        finally:
            ending.cancel()

    def events(self) -> list[Event]:
        """The events in the ledger, without the repeats of an insert."""
        rows = {row["hash"]: row for row in self.database.tables["event_log"]}
        return [Event.model_validate(row) for row in rows.values()]

    async def spawn(self, *teams: LoadedTeam) -> Process:
        """Start a worker process. Returns when it is serving."""
        process, serving, stopping = Process(), asyncio.Event(), asyncio.Event()

        async def serve() -> None:
            async with Workers(self._services, self._platform).serving(*teams):
                serving.set()
                await stopping.wait()

        task = self.loop.create_task(serve(), context=process.context())
        task.add_done_callback(lambda _: serving.set())
        self._processes[process] = task, stopping
        await serving.wait()
        if task.done():
            task.result()
        return process

    def kill(self, process: Process) -> None:
        """As `kill -9` does: none of its code runs any more, not even a `finally`."""
        process.is_frozen = True
        for worker in self.server.workers():
            if worker.context.get(PROCESS) is process:
                self.server.remove_worker(worker)

    async def pause(self, process: Process, seconds: float) -> None:
        """As SIGSTOP and then SIGCONT do."""
        process.is_frozen = True
        await asyncio.sleep(seconds)
        self.loop.thaw(process)
        self.server.look_for_workers()

    async def stop(self, process: Process) -> None:
        """As SIGTERM does: it takes no new work, and finishes its calls."""
        task, stopping = self._processes[process]
        stopping.set()
        await asyncio.shield(task)


def _resolve(future: asyncio.Future[None], *_news: Any) -> None:
    if not future.done():
        future.set_result(None)


class _Services(Services):
    def __init__(self, settings: Settings, temporal: TemporalClient, database: Database) -> None:
        super().__init__(settings)
        self._temporal, self._database = temporal, database


class _Client(Client):
    def __init__(self, services: Services, platform: Platform) -> None:
        self.services, self._workers = services, Workers(services, platform)

"""Starts the workers and the console, and keeps doing to them and to the services what happens in an operation."""

import asyncio
import os
import random
import signal
from collections import Counter
from contextlib import suppress

from temporalio.service import RPCError

from benchmarks.chaos.payments import TEAM
from benchmarks.chaos.scene import Scene
from benchmarks.chaos.workers import RETINUE
from benchmarks.stage import Stage
from retinue.embedded.clickhouse import ClickHouse
from retinue.embedded.temporal import Temporal
from retinue.schemas.payloads.coordination import coordinator_id

_FAULTS = [
    ["worker"],
    ["worker", "console"],
    ["temporal"],
    ["clickhouse"],
    ["worker", "clickhouse"],
    ["pause", "coordinator"],
    ["deploy"],
]


class Havoc:
    def __init__(self, stage: Stage, scene: Scene) -> None:
        self.kills: Counter[str] = Counter()
        self.other_faults: Counter[str] = Counter()
        self.is_over = False
        self._stage, self._scene, self._dice = stage, scene, random.Random(scene.seed)

    async def start(self) -> None:
        await asyncio.gather(self._scene.workers.replenish(), self._start_console())

    async def wreak(self) -> None:
        """Each round has each fault at least once, so that a short run does too."""
        while not self.is_over:
            is_first = not self.kills
            for names in self._dice.sample(_FAULTS, len(_FAULTS)):
                await asyncio.sleep(self._dice.uniform(2, 8))
                self.other_faults["workers that a tool ended"] += await self._scene.workers.replenish()
                if is_first or not self.is_over:
                    await asyncio.gather(*map(self._strike, names))

    async def _strike(self, name: str) -> None:
        workers, dice = self._scene.workers, self._dice
        if name == "pause":
            self.other_faults["pauses"] += 1
            # The longer ones outlast a heartbeat's timeout.
            await workers.pause(dice.randrange(2), dice.choice([3, 15, 20]))
        elif name == "deploy":
            self.other_faults["deploys"] += 1
            await workers.deploy()
        elif name == "coordinator":
            temporal = await self._scene.client.services.temporal()
            with suppress(RPCError):
                await temporal.get_workflow_handle(coordinator_id(TEAM)).terminate()
                self.other_faults["coordinators terminated"] += 1
        else:
            self.kills[name] += 1
            await self._kill(name)

    async def _kill(self, name: str) -> None:
        if name == "worker":
            await self._scene.workers.kill(self._dice.randrange(2))
        elif name == "console":
            self._scene.console.url = None
            self._server.kill()
            await self._start_console()
        else:
            service = Temporal() if name == "temporal" else ClickHouse()
            record = self._stage.home.record(service.name)
            assert record is not None and record.pid is not None, f"{name} has died by itself"
            os.kill(record.pid, signal.SIGKILL)
            await asyncio.sleep(self._dice.choice([0.5, 2, 5, 12]))
            await asyncio.to_thread(self._stage.home.ensure, service)

    async def _start_console(self) -> None:
        self._server, said = await self._stage.spawn_until(r"is at (\S+)\n", RETINUE, "serve", "--port", 0)
        self._scene.console.url = said[1]

"""Starts the workers and the console, and keeps killing them and the services."""

import asyncio
import os
import random
import signal
import subprocess
from collections import Counter
from pathlib import Path

from benchmarks.chaos.console import Console
from benchmarks.stage import Stage
from retinue.embedded.clickhouse import ClickHouse
from retinue.embedded.temporal import Temporal

_RETINUE = "benchmarks.chaos.sabotage"
_TEAMS = [
    Path(__file__).parent / "team" / name for name in ("team.yaml", "notes.yaml", "talk.yaml", "read.yaml")
]
_VICTIMS = [["worker"], ["worker", "console"], ["temporal"], ["clickhouse"], ["worker", "clickhouse"]]


class Havoc:
    def __init__(self, stage: Stage, console: Console, seed: int) -> None:
        self.kills: Counter[str] = Counter()
        self.is_over = False
        self._stage, self._console, self._dice = stage, console, random.Random(seed)
        self._workers: list[subprocess.Popen[bytes]] = []

    async def start(self) -> None:
        await asyncio.gather(self._start_worker(), self._start_worker(), self._start_console())

    async def wreak(self) -> None:
        """Each round kills each kind of process at least once, so that a short run does too."""
        while not self.is_over:
            is_first = not self.kills
            for names in self._dice.sample(_VICTIMS, len(_VICTIMS)):
                await asyncio.sleep(self._dice.uniform(2, 8))
                if is_first or not self.is_over:
                    await asyncio.gather(*map(self._kill, names))

    async def _kill(self, name: str) -> None:
        self.kills[name] += 1
        if name == "worker":
            self._workers.pop(self._dice.randrange(2)).kill()
            await self._start_worker()
        elif name == "console":
            self._console.url = None
            self._server.kill()
            await self._start_console()
        else:
            service = Temporal() if name == "temporal" else ClickHouse()
            record = self._stage.home.record(service.name)
            assert record is not None and record.pid is not None, f"{name} has died by itself"
            os.kill(record.pid, signal.SIGKILL)
            await asyncio.sleep(self._dice.choice([0.5, 2, 5, 12]))
            await asyncio.to_thread(self._stage.home.ensure, service)

    async def _start_worker(self) -> None:
        self._workers.append(await self._stage.serve(_RETINUE, "worker", *_TEAMS))

    async def _start_console(self) -> None:
        self._server, said = await self._stage.spawn_until(r"is at (\S+)\n", _RETINUE, "serve", "--port", 0)
        self._console.url = said[1]

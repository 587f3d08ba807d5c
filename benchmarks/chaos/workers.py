"""The two worker processes, and the editions of the teams that deploys give them."""

import asyncio
import os
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.stage import Stage

RETINUE = "benchmarks.chaos.sabotage"

_SOURCE = Path(__file__).parent / "team"
_TEAMS = (
    "team.yaml",
    "notes.yaml",
    "talk.yaml",
    "read.yaml",
    "crash.yaml",
    "stream.yaml",
    "order.yaml",
    "code.yaml",
)
_NUMBERED = ("EDITION = ", "Edition ", "greet_")


@dataclass(frozen=True)
class _Worker:
    process: subprocess.Popen[bytes]
    pid: int
    """Its own, which under the tests is not that of `process`."""
    edition: int


class Workers:
    """Each edition has a new tool, another default for the currency, and other instructions."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._edition = stage, 1
        self._serving: list[_Worker] = []
        self._stopping: list[_Worker] = []
        self._write_edition()

    @property
    def oldest_edition(self) -> int:
        living = [it.edition for it in [*self._serving, *self._stopping] if it.process.poll() is None]
        # One that is starting may have the edition before the newest.
        return min([*living, self._edition - 1])

    async def replenish(self) -> int:
        """Start as many as are missing, and say how many those were."""
        self._serving = [it for it in self._serving if it.process.poll() is None]
        missing = 2 - len(self._serving)
        await asyncio.gather(*(self._start() for _ in range(missing)))
        return missing

    async def kill(self, index: int) -> None:
        self._serving.pop(index).process.kill()
        await self._start()

    async def pause(self, index: int, seconds: float) -> None:
        worker = self._serving[index]
        self._signal(worker, signal.SIGSTOP)
        await asyncio.sleep(seconds)
        self._signal(worker, signal.SIGCONT)

    async def deploy(self) -> None:
        """Replace only the older worker, so that two editions run side by side."""
        self._edition += 1
        self._write_edition()
        await self._start()
        self._stopping.append(old := self._serving.pop(0))
        self._signal(old, signal.SIGTERM)

    async def _start(self) -> None:
        edition, teams = self._edition, [self._folder / name for name in _TEAMS]
        process, said = await self._stage.spawn_until(r"(?s)pid (\d+).*Serving", RETINUE, "worker", *teams)
        self._serving.append(_Worker(process, int(said[1]), edition))

    def _signal(self, worker: _Worker, number: signal.Signals) -> None:
        if worker.process.poll() is None:
            os.kill(worker.pid, number)

    @property
    def _folder(self) -> Path:
        return self._stage.folder / f"edition-{self._edition}"

    def _write_edition(self) -> None:
        shutil.copytree(_SOURCE, self._folder, ignore=shutil.ignore_patterns("__pycache__"))
        for file in self._folder.iterdir():
            text = file.read_text()
            for prefix in _NUMBERED:
                text = text.replace(f"{prefix}1", f"{prefix}{self._edition}")
            file.write_text(text)

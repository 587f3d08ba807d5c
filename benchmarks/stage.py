"""A throwaway home with real services, and the processes that a measurement starts in it."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from retinue import Client
from retinue.embedded import SERVICES
from retinue.embedded.home import Home
from retinue.settings import Settings

ROOT = Path(__file__).parent.parent


@dataclass
class Stage:
    folder: Path
    client: Client
    variables: dict[str, str]
    python: str = sys.executable
    processes: list[subprocess.Popen[bytes]] = field(default_factory=list)

    @property
    def home(self) -> Home:
        return self.client.services.home

    @property
    def environment(self) -> dict[str, str]:
        kept = {
            key: text for key, text in os.environ.items() if not key.startswith(("RETINUE_", "TEMPORAL_"))
        }
        return kept | {"RETINUE_HOME": str(self.home.path), "PYTHONPATH": str(ROOT)} | self.variables

    def spawn(self, module: str, *arguments: object) -> tuple[subprocess.Popen[bytes], Path]:
        """A Python process, and the file that has what it prints."""
        log = self.folder / f"process-{len(self.processes)}.log"
        with log.open("wb") as output:
            command = [self.python, "-m", module, *map(str, arguments)]
            self.processes.append(
                subprocess.Popen(command, env=self.environment, stdout=output, stderr=output)
            )
        return self.processes[-1], log

    async def serve(self, module: str, *arguments: object) -> subprocess.Popen[bytes]:
        """Returns once the process says that it is serving."""
        return (await self.spawn_until("Serving", module, *arguments))[0]

    async def spawn_until(
        self, pattern: str, module: str, *arguments: object
    ) -> tuple[subprocess.Popen[bytes], re.Match[str]]:
        """Returns once the process has printed what matches the pattern."""
        process, log = self.spawn(module, *arguments)
        while not (said := re.search(pattern, log.read_text())):
            if process.poll() is not None:
                raise RuntimeError(f"{module} did not start:\n{log.read_text()}")
            await asyncio.sleep(0.05)
        return process, said


@asynccontextmanager
async def staged(folder: Path | None = None, **variables: str) -> AsyncIterator[Stage]:
    """A `folder` that is given is kept."""
    with tempfile.TemporaryDirectory(prefix="retinue-") as scratch:
        folder = folder or Path(scratch)
        keys = tuple(filter(None, [variables.get("RETINUE_LEDGER_KEY")]))
        async with Client(Settings(home=folder / "home", ledger_keys=keys)) as client:
            stage = Stage(folder, client, variables)
            try:
                # While a service is down, another home would take its usual ports.
                for service in SERVICES:
                    await asyncio.to_thread(stage.home.ensure, service(), has_usual_ports=False)
                await client.services.temporal()
                await (await client.services.database()).open()
                yield stage
            finally:
                for process in stage.processes:
                    process.kill()
                    process.wait()
                for service in SERVICES:
                    stage.home.stop(service.name)

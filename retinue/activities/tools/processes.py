"""Runs one call in a process of its own, which cannot stall or end the worker, and which can be killed.

The process is started afresh and runs the tool's file as the worker read it. A fork would inherit locks that
other threads hold.
"""

import asyncio
import inspect
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

from retinue.activities.tools.results import Results, fault
from retinue.schemas.payloads.calls import Fault
from retinue.teams.tools.decorator import Tool, ToolContext, ToolFile, load_tools
from retinue.teams.tools.resources import OpenResources

_LOAD_SECONDS = 120


@dataclass(frozen=True)
class Job:
    file: ToolFile
    tool: str
    arguments: dict[str, Any]
    context: ToolContext
    results: Results


class ToolProcess:
    """`load` and `call` block. Loading is apart, so that it counts against no tool's timeout."""

    def __init__(self) -> None:
        self._channel, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for the worker, which lets its calls finish.
                start_new_session=True,
            )

    def load(self, job: Job) -> Fault | None:
        with suppress(EOFError, OSError):
            self._channel.send(sys.path)
            self._channel.send(job)
            if self._channel.poll(_LOAD_SECONDS) and self._channel.recv() == "loaded":
                return None
        return fault("transient", f"its process did not load `{job.file.path.name}`; see the worker's log")

    def call(self) -> Any:
        """The result as plain data, or a `Fault`."""
        try:
            self._channel.send("go")
            return self._channel.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            how = f"exited with code {code}" if code >= 0 else f"was ended by signal {-code}"
            return fault("transient", f"its process {how}", acted=True)

    def kill(self) -> None:
        """End the process, and those that it has started."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """End the process, if it is still there. Those that it has started are left running."""
        self._process.kill()
        self._process.wait()


def _serve(channel: Connection) -> None:
    os.set_inheritable(channel.fileno(), False)
    sys.path[:] = channel.recv()
    job: Job = channel.recv()
    tool = {it.spec.name: it for it in load_tools(job.file.path, job.file.sources)}[job.tool]
    channel.send("loaded")
    channel.recv()
    threading.Thread(target=_end_with_the_worker, args=(channel,), daemon=True).start()
    try:
        outcome = job.results.of_return(_call(tool, job))
    except BaseException as error:
        outcome = job.results.of_error(job.tool, error)
    sys.stdout.flush()
    channel.send(outcome)


def _call(tool: Tool, job: Job) -> Any:
    """The process opens the tool's resources for this one call."""
    with asyncio.Runner() as runner:
        resources = OpenResources()
        runner.run(resources.open(tool.resources.values()))
        try:
            keywords = tool.keywords(job.arguments, job.context) | resources.keywords(tool.resources)
            returned = tool.function(**keywords)
            return runner.run(_awaited(returned)) if inspect.isawaitable(returned) else returned
        finally:
            with suppress(Exception):
                runner.run(resources.aclose())


async def _awaited(awaitable: Any) -> Any:
    return await awaitable


def _end_with_the_worker(channel: Connection) -> None:
    """Nobody would learn the outcome, and a person may be about to have the call made again."""
    channel.poll(None)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))

"""Times one system, in a process of its own. Its last line is the figures, as JSON."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.speed.peers import SYSTEMS, Run

IN_FLIGHT = 40
_ALONE = 15
_CROWDED = 120


async def timed(run: Run) -> float:
    started = time.perf_counter()
    await run()
    return time.perf_counter() - started


async def crowd(run: Run, count: int) -> None:
    room = asyncio.Semaphore(IN_FLIGHT)

    async def one() -> None:
        async with room:
            await run()

    await asyncio.gather(*(one() for _ in range(count)))


def cpu_seconds() -> dict[str, float]:
    pids = {"own": os.getpid(), **json.loads(os.environ["BENCH_PIDS"])}
    return {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}


async def race(name: str, folder: Path) -> None:
    async with SYSTEMS[name][1](folder) as run:
        await crowd(run, IN_FLIGHT // 2)
        latency = median([await timed(run) for _ in range(_ALONE)])
        before = cpu_seconds()
        seconds = await timed(lambda: crowd(run, _CROWDED))
        cpu_ms = {name: (used - before[name]) * 1000 / _CROWDED for name, used in cpu_seconds().items()}
        print(
            json.dumps({"latency_ms": latency * 1000, "per_second": _CROWDED / seconds, **cpu_ms}), flush=True
        )


if __name__ == "__main__":
    asyncio.run(race(sys.argv[1], Path(sys.argv[2])))
    os._exit(0)  # DBOS leaves threads behind.

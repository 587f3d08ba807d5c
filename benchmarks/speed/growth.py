"""Retinue alone: its overhead, its commands, its footprint, and how it grows."""

import asyncio
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import orjson
import psutil

from benchmarks.speed.peers import INPUT, NAMES
from benchmarks.speed.race import crowd, timed
from benchmarks.stage import Stage
from retinue.audit.histories import read_runs

_MIB = 2**20
_CHAIN = [{"agent": name} for name in NAMES]


def _written(stage: Stage, name: str, flow: Any, seconds: float = 0) -> Path:
    team = {
        "team": name,
        "providers": {"bench": {"base_url": "${BENCH_MODEL_URL}"}},
        "llm": {
            "provider": "bench",
            "model": str(seconds),
            "max_tokens": 100,
            "price": {"input": 1, "output": 2},
        },
        "budget": {"tokens": 10**8},
        "silence": ["unused", "no_validator"],
        "agents": [{"name": name, "timeout": "1h"} for name in NAMES],
        "flow": flow,
    }
    (file := stage.folder / f"{name}.yaml").write_bytes(orjson.dumps(team))
    return file


@asynccontextmanager
async def _worker(stage: Stage, name: str, flow: Any, seconds: float = 0) -> AsyncIterator[psutil.Process]:
    process = await stage.serve("retinue", "worker", _written(stage, name, flow, seconds))
    try:
        yield psutil.Process(process.pid)
    finally:
        process.kill()


async def _run(stage: Stage, name: str, input: Any = INPUT) -> str:
    envelope = await (await stage.client.start(name, input)).result()
    assert envelope.status == "success", envelope
    return envelope.trace_id


def _peak_mib(process: psutil.Process) -> float:
    """Linux keeps the peak. Elsewhere, this is the size now."""
    status = Path(f"/proc/{process.pid}/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return float(process.memory_info().rss / _MIB)


async def overhead(stage: Stage) -> None:
    added_ms = {}
    for calls in (5, 10):
        async with _worker(stage, name := f"slow{calls}", _CHAIN * (calls // 5), seconds=1):
            times = [await timed(partial(_run, stage, name)) for _ in range(3)]
        added_ms[calls] = (median(times[1:]) - calls) * 1000
    each = (added_ms[10] - added_ms[5]) / 5
    print(f"With a model that takes 1 s, each further call adds {each:.0f} ms.", end=" ")
    print(f"With the task's start and end, a chain of five adds {added_ms[5] / 5:.0f} ms a call.")


async def commands(stage: Stage) -> None:
    file = _written(stage, "one", _CHAIN[:1])
    for arguments in (["run", str(file), INPUT], ["sql", "SELECT count() FROM tasks"], ["check", str(file)]):

        def once(arguments: list[str] = arguments) -> None:
            subprocess.run(
                [sys.executable, "-m", "retinue", *arguments],
                env=stage.environment,
                check=True,
                capture_output=True,
            )

        times = [await timed(lambda: asyncio.to_thread(once)) for _ in range(3)]
        print(f"`retinue {arguments[0]}`: {median(times):.2f} s")


async def sizing(stage: Stage) -> None:
    size = """
        SELECT sum(bytes_on_disk) AS disk, sum(data_uncompressed_bytes) AS raw, sum(rows) AS rows
        FROM system.parts WHERE table = 'event_log' AND active
    """
    tasks, ids = 120, []

    async def run() -> None:
        ids.append(await _run(stage, "sized"))

    [before] = await stage.client.sql(size)
    async with _worker(stage, "sized", _CHAIN):
        await crowd(run, tasks)
    [after] = await stage.client.sql(size)
    disk, raw, rows = ((after[key] - before[key]) / tasks for key in ("disk", "raw", "rows"))
    print(f"Ledger, a task: {rows:.1f} rows, {raw:,.0f} bytes, {disk:,.0f} on disk")
    runs = await read_runs(await stage.client.services.temporal(), [(id, None) for id in ids])
    events = [event for run in runs for event in run.history.events]
    kinds = Counter(str(event.WhichOneof("attributes")).removesuffix("_event_attributes") for event in events)
    actions = ["workflow_execution_started", "activity_task_scheduled", "marker_recorded", "timer_started"]
    history_bytes = sum(event.ByteSize() for event in events)
    print(f"Temporal, a task: {len(events) / tasks:.1f} events, {history_bytes / tasks:,.0f} bytes;", end=" ")
    print(", ".join(f"{kinds[it] / tasks:.1f} {it}" for it in actions))
    started = time.perf_counter()
    report = await stage.client.verify()
    assert report.ok, report.findings
    print(f"`verify`: {report.tasks / (time.perf_counter() - started):.0f} tasks/s")


async def waiting(stage: Stage) -> None:
    """Calls that take an hour, and holds."""
    count, room = 1000, asyncio.Semaphore(20)

    async def limited(request: Awaitable[Any]) -> Any:
        async with room:
            return await request

    for name, flow, seconds in (("calling", _CHAIN, 3600), ("holding", [_CHAIN[0], {"approval": "Go?"}], 0)):
        async with _worker(stage, name, flow, seconds) as worker:
            tasks = await asyncio.gather(*(limited(stage.client.start(name, INPUT)) for _ in range(count)))
            give_up_at = time.monotonic() + 180

            async def at_rest(name: str = name, worker: psutil.Process = worker) -> int:
                if name == "holding":
                    return len(await stage.client.holds(team=name))
                port = int(stage.variables["BENCH_MODEL_URL"].split(":")[2].partition("/")[0])
                return sum(bool(it.raddr) and it.raddr.port == port for it in worker.net_connections())

            while await at_rest() < count and time.monotonic() < give_up_at:  # noqa: ASYNC110
                await asyncio.sleep(2)
            await asyncio.sleep(15)
            lost = await stage.client.sql(
                f"SELECT error, count() AS n FROM model_calls WHERE team = '{name}' AND outcome != 'ok' GROUP BY error"
            )
            peak = f"{_peak_mib(worker):.0f} MiB at the peak"
            print(
                f"{await at_rest():,} of {count:,} tasks {name}: {peak}, {sum(it['n'] for it in lost)} calls lost"
            )
            for it in lost:
                print(f"  {it['n']}: {it['error']}")
        temporal = await stage.client.services.temporal()
        await asyncio.gather(*(limited(temporal.get_workflow_handle(task.id).terminate()) for task in tasks))


async def growth(stage: Stage) -> None:
    for shape, count in [("items", 100), ("items", 1000), ("steps", 100), ("steps", 1000), ("items", 3000)]:
        name = f"{shape}{count}"
        flow = [{"for_each": "input", "do": _CHAIN[:1]}] if shape == "items" else _CHAIN[:1] * count
        async with _worker(stage, name, flow) as worker:
            idle, started = _peak_mib(worker), time.perf_counter()
            id = await _run(stage, name, list(range(count)) if shape == "items" else INPUT)
            seconds, grown = time.perf_counter() - started, _peak_mib(worker) - idle
        runs = await read_runs(await stage.client.services.temporal(), [(id, None)])
        longest = max(len(run.history.events) for run in runs)
        took = f"{seconds:.1f} s | {seconds * 1000 / count:.1f} ms each"
        print(f"| {count:,} {shape} | {took} | +{grown:.0f} MiB | {len(runs)} runs of ≤{longest:,} events |")

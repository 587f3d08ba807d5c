import asyncio
import json
import socket
from statistics import median
from typing import Annotated, Any

import typer

from benchmarks.speed import growth
from benchmarks.speed.peers import SYSTEMS
from benchmarks.speed.race import IN_FLIGHT
from benchmarks.stage import Stage, staged

PARTS = {
    "overhead": growth.overhead,
    "commands": growth.commands,
    "sizing": growth.sizing,
    "growth": growth.growth,
    "waiting": growth.waiting,
}


async def compare(stage: Stage, names: list[str], rounds: int) -> None:
    """The systems take turns, so that a slow spell of the machine falls on all of them."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for name in names * rounds:
        process, log = stage.spawn("benchmarks.speed.race", name, stage.folder)
        if await asyncio.to_thread(process.wait):
            raise RuntimeError(log.read_text())
        results[name].append(json.loads(log.read_text().splitlines()[-1]))
    figures = {
        name: {key: median(it[key] for it in runs) for key in runs[0]} for name, runs in results.items()
    }
    print(
        f"| | Latency | Tasks/s at {IN_FLIGHT} (range) | CPU ms a task: own | Temporal | ClickHouse | model |"
    )
    for name, it in figures.items():
        rates = sorted(run["per_second"] for run in results[name])
        cpu = " | ".join(f"{it[key]:.0f}" for key in ("own", "temporal", "clickhouse", "model"))
        rate = f"{it['per_second']:.1f} ({rates[0]:.1f} to {rates[-1]:.1f})"
        print(f"| {SYSTEMS[name][0]} | {it['latency_ms']:.0f} ms | {rate} | {cpu} |")
    for other in (name for name in ("pydantic_ai", "empty") if {name, "retinue"} <= figures.keys()):
        rate, latency = (
            figures["retinue"][key] / figures[other][key] for key in ("per_second", "latency_ms")
        )
        print(f"Beside {SYSTEMS[other][0]}: {rate:.2f} times the throughput, {latency:.2f} the latency")


async def bench(parts: list[str], rounds: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    async with staged(BENCH_MODEL_URL=f"http://127.0.0.1:{port}/v1", RETINUE_LEDGER_KEY="bench") as stage:
        model = await stage.serve("benchmarks.speed.model", port)
        pids: dict[str, Any] = {
            name: (it := stage.home.record(name)) and it.pid for name in ("temporal", "clickhouse")
        }
        stage.variables["BENCH_PIDS"] = json.dumps(pids | {"model": model.pid})
        stage.variables["BENCH_TEMPORAL"] = (
            await stage.client.services.temporal()
        ).service_client.config.target_host
        if names := [part for part in parts if part in SYSTEMS]:
            await compare(stage, names, rounds)
        for part in (PARTS[name] for name in parts if name in PARTS):
            await part(stage)


def main(
    parts: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join([*SYSTEMS, *PARTS])}. Default: all.")
    ] = None,
    rounds: int = 3,
) -> None:
    if unknown := set(parts or ()) - {*SYSTEMS, *PARTS}:
        raise typer.BadParameter(f"there is no part `{min(unknown)}`")
    asyncio.run(bench(parts or [*SYSTEMS, *PARTS], rounds))


typer.run(main)

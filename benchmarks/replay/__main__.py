import asyncio
import json
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.replay.measures import measure
from benchmarks.replay.recordings import BadData, Recording, load
from benchmarks.replay.report import report
from benchmarks.replay.run import Run, replay
from benchmarks.replay.server import Delays
from benchmarks.replay.system import System
from benchmarks.replay.targets import misses
from benchmarks.replay.tools import READ_VERBS, Tool, infer_tools
from benchmarks.replay.with_pydantic_ai import PydanticAI
from benchmarks.replay.with_retinue import Retinue
from benchmarks.replay.with_temporal import PydanticAIOnTemporal
from benchmarks.stage import staged

TITLES = {
    "retinue": "Retinue",
    "pydantic_ai": "Pydantic AI",
    "temporal": "Pydantic AI + Temporal",
    "langgraph": "LangGraph",
}
_WRITES_HELP = f"The tools that change something, with commas. Default: all but {'*, '.join(READ_VERBS)}*."


@asynccontextmanager
async def _system(name: str) -> AsyncIterator[System]:
    if name == "retinue":
        async with staged() as stage:
            yield Retinue(stage.client)
    elif name == "pydantic_ai":
        yield PydanticAI()
    elif name == "temporal":
        async with staged() as stage:
            yield PydanticAIOnTemporal(
                (await stage.client.services.temporal()).service_client.config.target_host
            )
    else:
        # Only the `bench` extra has it.
        from benchmarks.replay.with_langgraph import LangGraph

        with tempfile.TemporaryDirectory(prefix="langgraph-") as folder:
            yield LangGraph(Path(folder))


def _progress(name: str, total: int, count: int) -> None:
    if count % 10 == 0 or count == total:
        print(f"{TITLES[name]}: {count} of {total}", file=sys.stderr)


async def _run(name: str, recordings: list[Recording], tools: list[Tool], delays: Delays) -> Run:
    async with _system(name) as system:
        return await replay(system, recordings, tools, partial(_progress, name, len(recordings)), delays)


def main(
    data: Annotated[Path, typer.Argument(exists=True, help="A JSON Lines file, or a folder of them.")],
    limit: Annotated[int | None, typer.Option(min=1, help="Replay only the first so many.")] = None,
    only: Annotated[str, typer.Option(help="The systems, with commas.")] = ",".join(TITLES),
    writes: Annotated[str | None, typer.Option(help=_WRITES_HELP)] = None,
    model_seconds: Annotated[float, typer.Option(min=0, help="How long each reply takes.")] = 0,
    tool_seconds: Annotated[float, typer.Option(min=0, help="How long each tool call takes.")] = 0,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the figures here.")] = None,
) -> None:
    """Replay conversations that are recorded in OpenAI's message format. Exit 1 if Retinue misses a target."""
    if unknown := set(only.split(",")) - TITLES.keys():
        raise typer.BadParameter(f"there is no system `{min(unknown)}`; choose from {', '.join(TITLES)}")
    try:
        recordings = load(data)
        tools = infer_tools(recordings, None if writes is None else [it for it in writes.split(",") if it])
    except BadData as error:
        raise typer.BadParameter(str(error)) from None
    delays = Delays(model_seconds, tool_seconds)
    runs = {
        it: asyncio.run(_run(it, recordings[:limit], tools, delays)) for it in TITLES if it in only.split(",")
    }
    figures = {name: measure(run, tools) for name, run in runs.items()}
    print(report({TITLES[name]: it for name, it in figures.items()}, tools), end="\n\n")
    if len({it.tools for run in runs.values() for played in run.playbacks for it in played.requests}) > 1:
        print("The requests did not all offer the same tools, which shows in the bills.")
    if json_file:
        json_file.write_text(json.dumps({name: asdict(it) for name, it in figures.items()}, indent=2) + "\n")
    if "retinue" not in figures:
        return
    peers = [it for name, it in figures.items() if name != "retinue"]
    missed = misses(figures["retinue"], peers)
    print("\n".join(f"Retinue misses a target: {it}." for it in missed) or "Retinue meets its targets.")
    if not peers:
        print("No peer ran, so the bill was not judged.")
    raise typer.Exit(1 if missed else 0)


typer.run(main)

import asyncio
import re
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import banking
from benchmarks.evaluation.ledger import ledger
from benchmarks.stage import Stage, staged

HERE = Path(__file__).parent
TEAMS = ["retrieval", "single", "support", "cautious"]
CASES = 150


async def evaluation(stage: Stage, data: Path, seed: int) -> None:
    stored, others = banking.split(data, seed)
    await (await stage.client.memory(HERE / "retrieval.yaml")).add(
        banking.saved(stored, stage.folder / "examples.jsonl")
    )
    stage.variables["BENCH_INTENTS"] = " ".join(sorted({row["category"] for row in stored}))
    cases = banking.saved(others[:CASES], stage.folder / "cases.jsonl")
    options = [
        "--cases",
        cases,
        "--expected",
        "category",
        "--concurrency",
        1,
        "--report",
        stage.folder / "report.html",
    ]
    process, log = stage.spawn("retinue", "eval", *(HERE / f"{name}.yaml" for name in TEAMS), *options)
    await asyncio.to_thread(process.wait)
    print(re.sub(r"(?m)^.*: \d+ of \d+\n", "", log.read_text()).replace(f"{HERE}/", ""))


def main(
    data: Annotated[
        Path | None, typer.Argument(help="Holds banking77/. Without it, the ledger is measured.")
    ] = None,
    seed: int = 2,
    keep: Annotated[Path | None, typer.Option(help="A folder in which to leave the home.")] = None,
) -> None:
    async def bench() -> None:
        async with staged(keep) as stage:
            await (evaluation(stage, data, seed) if data else ledger(stage))

    asyncio.run(bench())


typer.run(main)

"""How well memory finds things, and how fast. DATA holds banking77/, runbooks/ and alerts/."""

import asyncio
import json
import random
import re
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, quantiles
from typing import Annotated

import numpy as np
import typer

from benchmarks import banking
from benchmarks.stage import Stage, staged
from retinue import embed, tables
from retinue.client.memory import Memory
from retinue.schemas.memory import DEFAULT_EMBEDDER

QUERIES = 300
MULTILINGUAL = "sentence-transformers:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


async def empty(stage: Stage, name: str, embedder: str = DEFAULT_EMBEDDER) -> Memory:
    (file := stage.folder / f"{name}.yaml").write_text(
        f"{{team: {name}, memory: {{embedder: '{embedder}'}}, agents: [], flow: [{{tool: knowledge.search}}]}}"
    )
    return await stage.client.memory(file)


async def intents(stage: Stage, data: Path, seed: int) -> None:
    stored, others = banking.split(data, seed)
    memory = await empty(stage, "intents")
    await memory.add(banking.saved(stored, stage.folder / "examples.jsonl"))
    turns = asyncio.Semaphore(4)

    async def is_right(row: banking.Row) -> bool:
        async with turns:
            return (await memory.search(row["text"], limit=1))[0].data["category"] == row["category"]

    right = mean(await asyncio.gather(*map(is_right, others)))
    ours, theirs = (np.array(embed(row["text"] for row in rows)) for rows in (others, stored))
    nearest = (stored[it]["category"] for it in (ours @ theirs.T).argmax(axis=1))
    plain = mean(row["category"] == guess for row, guess in zip(others, nearest, strict=True))
    print(f"Right intent, of {len(others):,} rows: {right:.2%}. Plain nearest neighbour: {plain:.2%}")


async def runbooks(stage: Stage, data: Path, _seed: int) -> None:
    memory = await empty(stage, "runbooks")
    print(f"Runbooks: {(await memory.add(data / 'runbooks')).added} files")
    alerts = [
        it
        for file in sorted((data / "alerts").glob("*.json"))
        for it in json.loads(file.read_text())["alerts"]
    ]
    named, unnamed = [], []
    for alert in alerts:
        name, notes = alert["labels"]["alertname"], alert["annotations"]
        said = " ".join(text for key, text in notes.items() if key != "runbook_url")
        for found, query in (
            (named, f"{name} {said}"),
            (unnamed, re.sub(name, "", said, flags=re.IGNORECASE)),
        ):
            found.append(Path((await memory.search(query, limit=1))[0].key).stem == name)
    print(
        f"Of {len(alerts)} alerts, {sum(named)} find their runbook first, and {sum(unnamed)} without the name"
    )


async def speed(stage: Stage, data: Path, seed: int) -> None:
    """Each entry joins two of the questions, so that no two are the same."""
    stored, others = banking.split(data, seed)
    asked, rest, chance = others[:QUERIES], stored + others[QUERIES:], random.Random(seed)
    memory, count = await empty(stage, "speed"), 0
    for size in (10_000, 100_000):
        pairs = [chance.sample(rest, 2) for _ in range(size - count)]
        rows = [{"id": str(n), "text": f"{it[0]['text']} {it[1]['text']}"} for n, it in enumerate(pairs)]
        began = time.monotonic()
        await memory.add(banking.saved(rows, stage.folder / f"{size}.jsonl"))
        rate, count, times = len(rows) / (time.monotonic() - began), size, []
        for row in asked:
            began = time.monotonic()
            await memory.search(row["text"])
            times.append((time.monotonic() - began) * 1000)
        marks = quantiles(times, n=20)
        print(
            f"{size:,} entries: p50 {marks[9]:.0f} ms, p95 {marks[18]:.0f} ms; imported at {rate:.0f} a second"
        )


async def chinese(stage: Stage, _data: Path, _seed: int) -> None:
    """No question shares a character with its answer, so only meaning can find it. A model wrote the pairs."""
    pairs = [row.data for row in tables.read(Path(__file__).with_name("chinese_questions.jsonl")).rows]
    assert not any(set(it["question"]) & set(it["answer"]) - set("，、") for it in pairs)
    has_extra = find_spec("sentence_transformers") is not None
    for number, embedder in enumerate([DEFAULT_EMBEDDER, *[MULTILINGUAL] * has_extra]):
        memory = await empty(stage, f"chinese{number}", embedder)
        await memory.add(
            banking.saved([{"text": it["answer"]} for it in pairs], stage.folder / "answers.jsonl")
        )
        found = [[hit.text for hit in await memory.search(it["question"], limit=3)] for it in pairs]
        first, among = (
            sum(pair["answer"] in texts[:count] for pair, texts in zip(pairs, found, strict=True))
            for count in (1, 3)
        )
        print(f"{embedder}: of {len(pairs)} answers, {first} come first and {among} in the first three")
    if not has_extra:
        print("The multilingual embedder needs the extra `sentence-transformers`.")


PARTS = {part.__name__: part for part in (runbooks, speed, intents, chinese)}


def main(
    data: Path,
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}.")] = None,
    seed: int = 0,
    keep: Annotated[Path | None, typer.Option(help="A folder in which to leave the home.")] = None,
) -> None:
    async def bench() -> None:
        async with staged(keep) as stage, stage.client.worker():
            for name in parts or PARTS:
                await PARTS[name](stage, data, seed)

    asyncio.run(bench())


typer.run(main)

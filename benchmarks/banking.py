"""PolyAI's banking77, split into stored examples and other rows."""

import random
from collections import defaultdict
from pathlib import Path

import orjson

from retinue import tables

EXAMPLES_PER_INTENT = 20

Row = dict[str, str]


def split(data: Path, seed: int) -> tuple[list[Row], list[Row]]:
    by_intent = defaultdict(list)
    for row in tables.read(data / "banking77/train.csv").rows:
        by_intent[row.data["category"]].append(row.data)
    stored, others, chance = [], [], random.Random(seed)
    for rows in by_intent.values():
        chance.shuffle(rows)
        stored += rows[:EXAMPLES_PER_INTENT]
        others += rows[EXAMPLES_PER_INTENT:]
    chance.shuffle(others)
    return stored, others


def saved(rows: list[Row], file: Path) -> Path:
    file.write_bytes(b"\n".join(map(orjson.dumps, rows)))
    return file

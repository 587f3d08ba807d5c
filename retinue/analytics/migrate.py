"""Applies the numbered files in `migrations/`.

ClickHouse has no lock to take, so each statement must be safe to run twice and at once. Then workers
that start together, or one that is killed half-way, all arrive at the same tables.
"""

from collections.abc import Iterator
from importlib.resources import files

from clickhouse_connect.driver.asyncclient import AsyncClient

_LIST = """
CREATE TABLE IF NOT EXISTS retinue.migrations (name String, applied_at DateTime('UTC') DEFAULT now())
ENGINE = ReplacingMergeTree ORDER BY name
"""


async def migrate(client: AsyncClient) -> None:
    """Apply the missing migrations. An up-to-date ledger is only read, so a read-only user can call this."""
    applied = []
    if await client.command("EXISTS TABLE retinue.migrations"):
        applied = (await client.raw_query("SELECT name FROM retinue.migrations", fmt="TSV")).decode().split()
    else:
        await client.command("CREATE DATABASE IF NOT EXISTS retinue")
        await client.command(_LIST)
    for name, statements in scripts():
        if name not in applied:
            for statement in statements:
                await client.command(statement)
            await client.raw_insert("retinue.migrations", ["name"], name, fmt="TSV")


def scripts() -> Iterator[tuple[str, list[str]]]:
    """Each file's name and statements, in order."""
    for script in sorted((files(__package__) / "migrations").iterdir(), key=lambda script: script.name):
        yield script.name, script.read_text(encoding="utf-8").rstrip().removesuffix(";").split(";\n")

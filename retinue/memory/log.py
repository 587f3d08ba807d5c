"""The log of versions: what one reader sees of it, and the two steps by which a `MemoryCommitter` adds to it."""

from collections.abc import Sequence
from typing import Any

import orjson

from retinue.analytics.database import Database
from retinue.memory.relations import entities_in, relations_in
from retinue.schemas.memory import (
    ALL_TENANTS,
    Access,
    Commit,
    Draft,
    DraftStatus,
    Entry,
    Head,
    Shelf,
    ShelfStatus,
)
from retinue.schemas.values.value import canonical, digest

ON_SHELF = "layer = {layer:String} AND owner = {owner:String}"
FOR_TENANT = "tenant IN ({tenant:String}, '')"
IN_SIGHT = "(commit <= {as_of:UInt64} OR state = 'retracted' OR task_id = {task:String})"
EXPIRED = "ifNull(expires_at <= now64(6), false)"

_TABLES = ("memory_log", "memory_drafts", "memory_passages", "memory_terms", "cached_answers")
_DRAFTED = "FROM retinue.memory_drafts WHERE batch IN {batches:Array(String)}"
_OF_DRAFTED_KEYS = f"FROM memory_log WHERE {ON_SHELF} AND (tenant, key) IN (SELECT tenant, key {_DRAFTED})"
_DRAFT_STATUSES = f"""
SELECT batch, hex(sipHash128(tenant, key)) AS slot, entry, state, digest, expects, restores,
    done.version AS committed_as, heads.head AS head
FROM (SELECT batch, position, tenant, key, entry, state, digest, expects, restores {_DRAFTED} LIMIT 1 BY entry) AS d
LEFT ANY JOIN (SELECT entry, version {_OF_DRAFTED_KEYS}) AS done USING entry
LEFT ANY JOIN (
    SELECT tenant, key, argMax((version, entry, if({EXPIRED}, 'expired', state), digest), version) AS head
    {_OF_DRAFTED_KEYS} GROUP BY tenant, key
) AS heads USING (tenant, key)
ORDER BY indexOf({{batches:Array(String)}}, batch), position
"""
_APPEND = f"""
INSERT INTO retinue.memory_log
WITH indexOf({{entries:Array(UInt64)}}, entry) AS place, fromUnixTimestamp64Micro({{at:Int64}}, 'UTC') AS at
SELECT {{layer:String}}, {{owner:String}}, tenant, key, {{versions:Array(UInt32)}}[place], {{commit:UInt64}},
    entry, {{replaced:Array(UInt64)}}[place], state, {{digests:Array(String)}}[place], text, heading, data,
    entities, relations, source, author, trace_id, task_id,
    at, addMicroseconds(at, toInt64(lifetime * 1e6))
{_DRAFTED} AND place > 0 LIMIT 1 BY entry
"""


def query_parameters(access: Access) -> dict[str, Any]:
    """The parameters of `ON_SHELF`, `FOR_TENANT` and `IN_SIGHT`."""
    as_of = 2**62 if access.as_of is None else access.as_of
    return access.shelf.model_dump() | {
        "tenant": access.tenant,
        "as_of": as_of,
        "task": access.task_id or "-",
    }


def current(columns: str, keys: str = "true") -> str:
    """A query for the one version of each key that a reader sees. A tenant's own hides a shared one."""
    return f"""
        SELECT * FROM (
            SELECT tenant, key, version, entry, state, at, expires_at {columns and ", "}{columns}
            FROM memory_log WHERE {ON_SHELF} AND {FOR_TENANT} AND {IN_SIGHT} AND ({keys})
            ORDER BY version DESC LIMIT 1 BY tenant, key
        ) WHERE state = 'live' AND NOT {EXPIRED} ORDER BY tenant DESC LIMIT 1 BY key
    """


async def read(database: Database, access: Access, keys: Sequence[str]) -> dict[int, Entry]:
    """The current versions of some keys, by the id that each has in the index."""
    query = current("heading, text, data, author, trace_id", "key IN {keys:Array(String)}")
    rows = await database.rows(query, query_parameters(access) | {"keys": list(keys)}) if keys else []
    return {
        row["entry"]: Entry(
            **row
            | {"data": orjson.loads(row["data"]), "at": row["at"][:19]}
            | {"expires_at": row["expires_at"] and row["expires_at"][:19]},
            source_trace_id=row["trace_id"],
            shared=row["tenant"] == ALL_TENANTS,
        )
        for row in rows
    }


async def history(database: Database, access: Access, key: str | None, limit: int) -> list[dict[str, Any]]:
    """Every version, the newest first."""
    query = f"""
        SELECT key, version, status, tenant = '' AS shared, text, author, trace_id AS source_trace_id, at, expires_at
        FROM memories WHERE {ON_SHELF} AND {FOR_TENANT} AND ({{key:String}} = '' OR key = {{key:String}})
        ORDER BY commit DESC, key, version DESC LIMIT {{limit:UInt64}}
    """
    rows = await database.rows(query, query_parameters(access) | {"key": key or "", "limit": limit})
    return [row | {"shared": bool(row["shared"])} for row in rows]


async def heads(database: Database, access: Access) -> dict[str, dict[str, Any]]:
    """The `state`, `digest` and `source` of the newest version of each of one tenant's keys."""
    query = f"""
        SELECT key, if({EXPIRED}, 'expired', state) AS state, digest, source FROM memory_log
        WHERE {ON_SHELF} AND tenant = {{tenant:String}} ORDER BY version DESC LIMIT 1 BY key
    """
    return {row["key"]: row for row in await database.rows(query, query_parameters(access))}


async def retractions(database: Database, access: Access) -> dict[str, dict[str, Any]]:
    """The texts that are retracted, under any key, and have not been restored, by their `text_part`."""
    logged = f"FROM memory_log WHERE {ON_SHELF} AND {FOR_TENANT}"
    query = f"""
        SELECT splitByChar('.', digest)[1] AS part, state, author, if(state = 'live', '', text) AS reason
        {logged} AND state != 'removed'
            AND part IN (SELECT splitByChar('.', digest)[1] {logged} AND state = 'retracted')
        ORDER BY commit DESC LIMIT 1 BY part
    """
    return {
        row["part"]: row
        for row in await database.rows(query, query_parameters(access))
        if row["state"] != "live"
    }


async def last_commit(database: Database, shelf: Shelf) -> int:
    [row] = await database.rows(
        f"SELECT max(commit) AS last FROM memory_log WHERE {ON_SHELF}", shelf.model_dump()
    )
    return int(row["last"])


def digest_of(draft: Draft) -> str:
    """A draft's digest. Its text part ignores letter case, spacing and the order of lines."""
    lines = sorted(
        filter(None, (" ".join(line.split()).rstrip(".。") for line in draft.text.casefold().split("\n")))
    )
    content = draft.model_dump(include={"text", "heading", "data", "entities", "relations"})
    return f"{digest(lines)[:14]}.{digest(content)[:14]}"


def draft_rows(access: Access, batch: str, drafts: Sequence[Draft]) -> list[dict[str, Any]]:
    """The rows of `memory_drafts` for a batch. The same batch always gives the same rows."""
    rows = []
    for position, draft in enumerate(drafts):
        is_live = draft.state == "live"
        relations = draft.relations or (relations_in(draft.text) if is_live else [])
        rows.append(
            draft.model_dump()
            | access.model_dump(include={"tenant", "author", "trace_id", "task_id"})
            | {"batch": batch, "position": position, "entry": int(digest(batch, position)[:15], 16)}
            | {"digest": digest_of(draft), "data": canonical(draft.data).decode()}
            | {
                "relations": [relation.model_dump() for relation in relations],
                "lifetime": access.lifetime if is_live else None,
            }
            | {"entities": list(dict.fromkeys(draft.entities + entities_in(draft.text, relations)))}
        )
    return rows


async def survey(database: Database, shelf: Shelf, batches: list[str]) -> ShelfStatus:
    rows = await database.rows(_DRAFT_STATUSES, shelf.model_dump() | {"batches": batches})
    standings = [
        DraftStatus(
            **row | {"head": dict(zip(Head.model_fields, row["head"], strict=True)) if row["head"][0] else {}}
        )
        for row in rows
    ]
    return ShelfStatus(last_commit=await last_commit(database, shelf), standings=standings)


async def append(database: Database, shelf: Shelf, batches: list[str], commit: Commit) -> None:
    """Append a commit in one insert, so that a reader sees all of it or none. Repeating it changes nothing."""
    columns = {"entries": "entry", "versions": "version", "replaced": "replaces", "digests": "digest"}
    parameters = {
        name: [getattr(addition, field) for addition in commit.additions] for name, field in columns.items()
    }
    stamp = {"commit": commit.number, "at": round(commit.at.timestamp() * 1e6), "batches": batches}
    await database.change(_APPEND, shelf.model_dump() | parameters | stamp)


async def count_versions(database: Database, tenant: str) -> dict[Shelf, int]:
    """How many versions a tenant has in each knowledge base. Its other layers count as one, with no owner."""
    query = """
        SELECT layer, if(layer = 'knowledge', owner, '') AS base, count() AS versions
        FROM memory_log FINAL WHERE tenant = {tenant:String} GROUP BY ALL
    """
    rows = await database.rows(query, {"tenant": tenant})
    return {Shelf(layer=row["layer"], owner=row["base"]): row["versions"] for row in rows}


async def erase(database: Database, tenant: str) -> None:
    """Delete a tenant's memory.

    Returns once the rows are gone from every query, and their parts are rewritten.
    """
    for table in _TABLES:
        await database.change(
            f"ALTER TABLE retinue.{table} DELETE WHERE tenant = {{tenant:String}}", {"tenant": tenant}
        )

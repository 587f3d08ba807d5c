"""Reads a conversation back from the ledger."""

from typing import Any

import orjson

from retinue.analytics.database import Database
from retinue.schemas.base import Frozen
from retinue.schemas.conversation import Response
from retinue.schemas.secrets import MASKED

_ROUNDS = """
SELECT kind, toUInt32(extract(path, '[0-9]+')) AS round, facts, payload FROM events
WHERE kind IN ('round_started', 'round_ended') AND trace_id = {id:String} AND tenant = {tenant:String}
    AND {round:UInt32} IN (0, round)
ORDER BY at, seq
"""


class Round(Frozen):
    round: int
    input: Any = None
    """None if it has expired."""
    response: Response | None = None
    """None while the round runs, or if it has expired."""


async def rounds_of(database: Database, id: str, tenant: str, number: int | None = None) -> list[Round]:
    rounds: dict[int, dict[str, Any]] = {}
    for row in await database.rows(_ROUNDS, {"id": id, "tenant": tenant, "round": number or 0}):
        payload = orjson.loads(row["payload"] or "{}")
        if row["kind"] == "round_started":
            rounds[row["round"]] = {"input": payload.get("input")}
        else:
            # After a secret too large to look into, each field of a payload is masked.
            if payload.get("kind") == MASKED:
                payload = {
                    "round": row["round"],
                    "kind": orjson.loads(row["facts"])["status"],
                    "data": MASKED,
                }
            rounds.setdefault(row["round"], {})["response"] = payload or None
    return [Round(round=round, **parts) for round, parts in sorted(rounds.items())]

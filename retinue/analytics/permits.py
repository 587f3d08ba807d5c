"""Permits for the switches of `retinue stress`, which turn the guards off or make a step fail.

A permit is a stored value, so issuing one takes the right to write to the ledger, and a client that can
only reach Temporal cannot. No task can store one either, since tasks store nothing so small unencrypted.
"""

import hashlib

from retinue.analytics import store
from retinue.analytics.database import Database
from retinue.schemas.errors import Failure
from retinue.schemas.values.value import encode


async def issue_permit(database: Database, task_id: str) -> None:
    await store.put(database, _permit_for(task_id), seal=False)


async def has_permit(database: Database, task_id: str) -> bool:
    try:
        await store.get(database, hashlib.sha256(_permit_for(task_id)).hexdigest(), None)
    except Failure:
        return False
    return True


def _permit_for(task_id: str) -> bytes:
    return encode({"permit": "stress", "task": hashlib.sha256(task_id.encode()).hexdigest()})

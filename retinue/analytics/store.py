"""Large values, kept under the hash of their content."""

import hashlib

from retinue.analytics.database import Database
from retinue.schemas.errors import Failure

_FIND = """
SELECT data FROM stored_values WHERE hash = {hash:String} AND lower(hex(SHA256(data))) = hash LIMIT 1
"""


async def put(database: Database, encoded: bytes) -> str:
    ref = hashlib.sha256(encoded).hexdigest()
    await database.insert("stored_values", [{"hash": ref, "data": encoded.decode()}])
    return ref


async def get(database: Database, ref: str) -> bytes:
    if encoded := await database.read(_FIND, {"hash": ref}, "RawBLOB"):
        return encoded
    raise Failure("flow_failed", f"the value {ref} is missing from `retinue.stored_values`, or was altered")

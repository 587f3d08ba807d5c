"""Large values, kept under the hash of their content."""

import hashlib

from retinue.analytics.database import Database
from retinue.encryption import sealed, unsealed
from retinue.schemas.errors import Failure
from retinue.schemas.value import Value

_FIND = """
SELECT data FROM stored_values WHERE hash = {hash:String} AND lower(hex(SHA256(data))) = hash LIMIT 1
"""


async def put(database: Database, encoded: bytes, *, seal: bool) -> Value:
    """A value that may hold a secret is encrypted, and only the reference has its key."""
    stored, key = sealed(encoded) if seal else (encoded, None)
    ref = hashlib.sha256(stored).hexdigest()
    await database.insert("stored_values", [{"hash": ref, "data": stored.decode()}])
    return Value(ref=ref, size_bytes=len(encoded), key=key)


async def get(database: Database, ref: str, key: str | None) -> bytes:
    if stored := await database.read(_FIND, {"hash": ref}, "RawBLOB"):
        return stored if key is None else unsealed(stored, key)
    raise Failure("flow_failed", f"the value {ref} has expired from `retinue.stored_values`, or was altered")

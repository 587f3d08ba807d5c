"""Large values, kept under the hash of their content."""

import base64
import hashlib
from typing import Any

import orjson

from retinue.analytics.database import Database
from retinue.documents.document import Document
from retinue.schemas.errors import Failure
from retinue.schemas.values.image import Image
from retinue.schemas.values.value import Value, encode
from retinue.temporal.encryption import sealed, unsealed

FIND = """
SELECT data FROM stored_values WHERE hash = {hash:String} AND lower(hex(SHA256(data))) = hash LIMIT 1
"""


async def put(database: Database, encoded: bytes, *, seal: bool) -> Value:
    """Store a value.

    With `seal`, for one that may hold a secret, it is encrypted and only the reference has the key.
    """
    stored, key = sealed(encoded) if seal else (encoded, None)
    ref = hashlib.sha256(stored).hexdigest()
    await database.insert("stored_values", [{"hash": ref, "data": stored.decode()}])
    return Value(ref=ref, size_bytes=len(encoded), key=key)


async def get(database: Database, ref: str, key: str | None) -> bytes:
    if stored := await database.read(FIND, {"hash": ref}, "RawBLOB"):
        return stored if key is None else unsealed(stored, key)
    raise Failure("flow_failed", f"the value {ref} has expired from `retinue.stored_values`, or was altered")


async def put_image(database: Database, media_type: str, in_base64: str) -> dict[str, Any]:
    return {"image": media_type, "stored": (await put(database, encode(in_base64), seal=False)).ref}


async def get_image(database: Database, ref: str) -> Image:
    try:
        return Image(base64.b64decode(await get(database, ref, None)))
    except (Failure, ValueError):
        raise Failure("invalid_input", f"no image is stored as {ref[:64]}; it may have expired") from None


async def put_document(database: Database, document: Document) -> dict[str, Any]:
    stored = await put(database, encode(document.inline()), seal=False)
    assert stored.ref is not None
    return reference_to(document, stored.ref)


async def get_document(database: Database, ref: str) -> Document:
    try:
        return Document.from_inline(orjson.loads(await get(database, ref, None)))
    except (Failure, ValueError):
        raise Failure("invalid_input", f"no document is stored as {ref[:64]}; it may have expired") from None


def reference_to(document: Document, ref: str) -> dict[str, Any]:
    text_bytes = len(document.text.encode())
    return {"document": document.media_type, "stored": ref, "pages": document.pages, "text_bytes": text_bytes}

"""A piece of JSON on its way between steps: the data itself, or a reference to where it is stored."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, Self

import orjson

from retinue.schemas.base import Frozen, omitted
from retinue.schemas.errors import Failure
from retinue.schemas.limits import INLINE_BYTES, NESTING_LEVELS, VALUE_LEVELS


class Value(Frozen):
    """A reference stands beside the data and never inside it, so no input can pose as one."""

    data: Any = None
    ref: str | None = None
    size_bytes: int = len("null")
    key: str | None = omitted(None)
    """Opens a stored value that may hold a secret. It never reaches ClickHouse."""
    is_message: bool = omitted(False)
    """It is what the user has said in a conversation, and not a step's result that happens to be equal."""

    @classmethod
    def of(cls, data: Any) -> Self:
        return cls(data=data, size_bytes=len(encode(data)))

    @property
    def needs_storing(self) -> bool:
        return self.ref is None and self.size_bytes > INLINE_BYTES

    @property
    def carried_bytes(self) -> int:
        """About how much it adds to a payload."""
        return 200 if self.ref else self.size_bytes + 32

    @property
    def shown(self) -> Any:
        """How it appears in the ledger."""
        return {"stored": self.ref, "bytes": self.size_bytes} if self.ref else self.data

    @property
    def for_caller(self) -> dict[str, Any]:
        """The reference to a stored value as its caller gets it, which is with the key."""
        return {"stored": self.ref, "bytes": self.size_bytes} | self.model_dump(include={"key"})

    def __bool__(self) -> bool:
        return self.ref is not None or bool(self.data)


NONE = Value()


def encode(data: Any, levels: int = VALUE_LEVELS) -> bytes:
    """Data as JSON, refusing what Temporal's payloads could not carry back unchanged."""
    try:
        encoded = orjson.dumps(data)
    except orjson.JSONEncodeError as error:
        if not _deeper_than(data, levels):
            raise Failure("too_large", f"a value does not fit JSON: {error}") from None
    else:
        if encoded.count(b"[") + encoded.count(b"{") <= levels or not _deeper_than(data, levels):
            return encoded
    raise Failure("too_large", f"a value is nested more than {levels} levels deep, which is the limit")


def encode_given(data: Any) -> bytes:
    """For what a caller gives. `encode` alone would turn a NaN into `null` without a word."""
    encoded = encode(data, NESTING_LEVELS)
    try:
        if b"null" in encoded:
            json.dumps(data, allow_nan=False, default=str)
    except ValueError:
        raise Failure("invalid_input", "JSON has no NaN or Infinity; give a number, or null") from None
    return encoded


def _deeper_than(data: Any, levels: int) -> bool:
    containers = [data] if isinstance(data, dict | list) else []
    for _ in range(levels):
        containers = [
            child
            for parent in containers
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(containers)


def as_text(data: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return data if isinstance(data, str) else orjson.dumps(data).decode()


def leaves_in(data: Any) -> Iterator[Any]:
    """The texts, numbers, booleans and nulls inside some data, in order."""
    if isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from leaves_in(part)
    else:
        yield data


def canonical(data: Any) -> bytes:
    """The same bytes for equal data, whatever the order of its keys."""
    return orjson.dumps(data, option=orjson.OPT_SORT_KEYS)


def digest(*parts: Any) -> str:
    return hashlib.sha256(canonical(parts)).hexdigest()


def fitted(id: str, limit_bytes: int) -> str:
    """An id that is too long keeps its start, and stays distinct."""
    if len(encoded := id.encode()) <= limit_bytes:
        return id
    return f"{encoded[: limit_bytes - 17].decode(errors='ignore')}~{digest(id)[:16]}"

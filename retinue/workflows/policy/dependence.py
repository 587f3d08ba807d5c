"""Says whether one write builds on another, so that the earlier may be undone only after the later."""

from collections.abc import Iterator
from typing import Any

from retinue.schemas.payloads.journal import Write


def given_by(write: Write) -> set[str]:
    """The identifiers that a write's result has brought into the task."""
    return set(_identifiers(write.result.data if write.result else None, "id")) - used_by(write)


def used_by(write: Write) -> set[str]:
    return set(_identifiers(write.arguments.data, ""))


def _identifiers(data: Any, name: str) -> Iterator[str]:
    """Any text, and the whole numbers that are named as ids. An amount may equal an id by chance."""
    if isinstance(data, dict):
        yield from (found for key, part in data.items() for found in _identifiers(part, key))
    elif isinstance(data, list):
        yield from (found for part in data for found in _identifiers(part, name))
    elif (isinstance(data, str) and data) or (type(data) is int and _names_an_id(name)):
        yield str(data)


def _names_an_id(name: str) -> bool:
    name = name.removesuffix("s")
    return name.lower() == "id" or name.endswith(("_id", "Id", "ID"))

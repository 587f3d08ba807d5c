"""Says whether one write builds on another, so that the earlier may be undone only after the later."""

from collections.abc import Iterator
from typing import Any

from retinue.schemas.payloads.journal import Write


def given_by(write: Write) -> set[str]:
    """The identifiers that a write's result has brought into the task.

    Those are the values that are named as ids, and any text with a digit. A currency may recur by chance.
    """
    leaves = _leaves(write.result.data if write.result else None, "id")
    found = {str(value) for name, value in leaves if _names_an_id(name) or _is_a_code(value)}
    return found - used_by(write)


def used_by(write: Write) -> set[str]:
    """A number counts only if it is named as an id, since an amount may equal one by chance."""
    return {
        str(value)
        for name, value in _leaves(write.arguments.data, "")
        if isinstance(value, str) or _names_an_id(name)
    }


def _leaves(data: Any, name: str) -> Iterator[tuple[str, str | int]]:
    if isinstance(data, dict):
        yield from (leaf for key, part in data.items() for leaf in _leaves(part, key))
    elif isinstance(data, list):
        yield from (leaf for part in data for leaf in _leaves(part, name))
    elif type(data) in (str, int) and data != "":
        yield name, data


def _is_a_code(value: str | int) -> bool:
    return isinstance(value, str) and any(map(str.isdigit, value))


def _names_an_id(name: str) -> bool:
    name = name.removesuffix("s")
    return name.lower() == "id" or name.endswith(("_id", "Id", "ID"))

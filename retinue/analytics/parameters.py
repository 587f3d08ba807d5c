"""Divides a query's large parameters, since ClickHouse refuses one of over 128 KiB."""

import re
from collections.abc import Iterator
from typing import Any

# Escaping can make a text four times as long.
_PART_BYTES = 30_000


def within_limits(query: str, parameters: dict[str, Any] | None) -> tuple[str, dict[str, Any] | None]:
    """The server joins the parts again, so that each is still bound as a parameter."""
    for name, value in (parameters or {}).items():
        if isinstance(value, str | list | tuple) and _size_of(value) > _PART_BYTES:
            parts = {f"{name}__{number}": part for number, part in enumerate(_parts_of(value))}
            joined = ", ".join(rf"{{{part}:\1}}" for part in parts)
            function = "concat" if isinstance(value, str) else "arrayConcat"
            query = re.sub(rf"{{\s*{re.escape(name)}\s*:([^{{}}]+)}}", f"{function}({joined})", query)
            parameters = {key: it for key, it in (parameters or {}).items() if key != name} | parts
    return query, parameters


def _parts_of(value: Any) -> Iterator[Any]:
    if len(value) == 1 or _size_of(value) <= _PART_BYTES:
        yield value
    else:
        yield from _parts_of(value[: len(value) // 2])
        yield from _parts_of(value[len(value) // 2 :])


def _size_of(value: Any) -> int:
    return len(ascii(value))

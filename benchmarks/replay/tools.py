"""Infers each tool's schema and effect from its recorded calls."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from benchmarks.replay.recordings import BadData, Recording

READ_VERBS = ("calculate", "check", "fetch", "find", "get", "list", "lookup", "read", "search", "think")

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    is_write: bool


def infer_tools(recordings: list[Recording], writes: Collection[str] | None = None) -> list[Tool]:
    """Unless `writes` lists them, a tool is a write if its name does not start with one of `READ_VERBS`."""
    arguments = defaultdict(list)
    for call in (call for it in recordings for reply in it.replies for call in reply.calls):
        arguments[call.name].append(call.arguments)
    if unknown := set(writes or ()) - arguments.keys():
        raise BadData(f"no recording calls `{min(unknown)}`; the tools are {', '.join(sorted(arguments))}")
    return [
        Tool(
            name=name,
            description=f"{' '.join(_words(name)).capitalize()}.",
            parameters=schema_of(arguments[name]),
            is_write=_words(name)[0] not in READ_VERBS if writes is None else name in writes,
        )
        for name in sorted(arguments)
    ]


def schema_of(values: list[Any]) -> dict[str, Any]:
    """A JSON Schema that all the values fit. A key is required if each of them has it."""
    if values and all(isinstance(it, dict) for it in values):
        keys = sorted({key for it in values for key in it})
        return {
            "type": "object",
            "properties": {key: schema_of([it[key] for it in values if key in it]) for key in keys},
            "required": [key for key in keys if all(key in it for it in values)],
            "additionalProperties": False,
        }
    if values and all(isinstance(it, list) for it in values):
        return {"type": "array", "items": schema_of([item for it in values for item in it])}
    types = {_TYPES.get(type(it)) for it in values}
    if types == {"integer", "number"}:
        return {"type": "number"}
    return {"type": types.pop()} if len(types) == 1 else {}


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+", name)] or [name]

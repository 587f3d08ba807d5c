"""Holds a worker's tool to what the task has pinned, and to what a person has approved.

After a deploy, or during one, the worker that gets a call may have another version of the tool, or none.
"""

from typing import Any

from retinue.schemas.team_file.definition import defaults_in
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import canonical
from retinue.teams.tools.decorator import Tool
from retinue.teams.validation import mismatch

_ABSENT = object()


def with_pinned_defaults(tool: Tool, pinned: JsonSchema | None, given: dict[str, Any]) -> dict[str, Any]:
    """Add each pinned default that is no longer the tool's. The others need not be valid as arguments."""
    if pinned is None or pinned == tool.spec.parameters:
        return given
    own, names = defaults_in(tool.spec.parameters), tool.spec.parameter_names
    defaults = defaults_in(pinned).items()
    return {name: it for name, it in defaults if name in names and own.get(name, _ABSENT) != it} | given


def suits_only_the_pinned_tool(
    tool: Tool, pinned: JsonSchema | None, given: Any, arguments: dict[str, Any]
) -> bool:
    """Whether this tool refuses arguments that were right, as given, for the version that the task has pinned."""
    if pinned is None or pinned == tool.spec.parameters:
        return False
    try:
        tool.normalize_arguments(arguments)
    except Exception:
        return mismatch(given, pinned) is None and mismatch(given, tool.spec.parameters) is not None
    return False


def has_other_parameters(tool: Tool, pinned: JsonSchema) -> bool:
    """Whether the parameters have changed in more than their descriptions, or the defaults that a task pins."""

    def essence(schema: JsonSchema) -> Any:
        parameters = schema.get("properties", {}).items()
        bare = {name: {key: part for key, part in it.items() if key != "default"} for name, it in parameters}
        return _undescribed(schema | {"properties": bare})

    return bool(essence(pinned) != essence(tool.spec.parameters))


def _undescribed(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return list(map(_undescribed, schema)) if isinstance(schema, list) else schema
    return {
        key: part if key == "default" else _undescribed(part)
        for key, part in schema.items()
        if not (key == "description" and isinstance(part, str))
    }


def amended(given: Any, normalized: Any, approved: Any) -> Any:
    """The given arguments, with the approved value wherever this tool would take another.

    The rest stay as they were given, since a validator need not accept its own output, or leave it unchanged.
    """
    if isinstance(given, dict) and isinstance(normalized, dict) and isinstance(approved, dict):
        return given | {
            name: amended(given.get(name), normalized.get(name), part)
            for name, part in approved.items()
            if normalized.get(name, _ABSENT) != part
        }
    lists = [it for it in (given, normalized, approved) if isinstance(it, list)]
    if len(lists) == 3 and len(set(map(len, lists))) == 1 and all(isinstance(it, dict) for it in given):
        return list(map(amended, *lists))
    return approved


def are_the_same(one: Any, other: Any) -> bool:
    """The order of a list does not count, since each process writes a set out in its own order."""
    return bool(_unordered(one) == _unordered(other))


def _unordered(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _unordered(part) for name, part in data.items()}
    return sorted(map(_unordered, data), key=canonical) if isinstance(data, list) else data

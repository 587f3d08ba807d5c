"""The signatures of the memory tools, which `retinue/memory/calls.py` implements.

Models read their docstrings.
"""

from dataclasses import replace
from typing import Annotated, Any, get_args

from pydantic import Field, StringConstraints

from retinue.schemas.base import Effect
from retinue.schemas.memory import Entry, Hit, Key, Layer, Lead, Relation, Written
from retinue.teams.tools.decorator import Tool, tool, tool_in

SUMMARY_CHARACTERS = 1000

_WHAT: dict[Layer, str] = {
    "working": "your notes for this turn",
    "private": "your own notes, which last from task to task",
    "case": "the notes that the agents of this task share",
    "knowledge": "the team's knowledge",
}


def search(
    query: str,
    limit: Annotated[int, Field(ge=1, le=50)] = 5,
    prefix: str = "",
    entity: str = "",
    within: str = "",
) -> list[Hit]:
    """Search {}. An empty query lists the newest. Narrow it by a key's `prefix`, an `entity`, or `within: 7d`."""
    raise NotImplementedError


def read(key: Key) -> Entry | None:
    """Read one whole entry of {}."""
    raise NotImplementedError


def related(question: str, hops: Annotated[int, Field(ge=1, le=4)] = 3) -> list[Lead]:
    """Follow relations in {} from the things that a question names. Each lead comes with its path."""
    raise NotImplementedError


def write(
    key: Key,
    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=16_000)],
    version: Annotated[int, Field(ge=0, le=2**31)] = 0,
    entities: Annotated[list[Key], Field(max_length=50)] = [],  # noqa: B006
    relations: Annotated[list[Relation], Field(max_length=50)] = [],  # noqa: B006
    ttl: str = "",
) -> Written:
    """Add to {}. To replace an entry, give the `version` that you read. `ttl: 10m` makes it expire sooner."""
    raise NotImplementedError


def retract(key: Key, reason: Annotated[str, Field(max_length=1000)]) -> Written:
    """Withdraw a wrong entry of {}, at once and for every task."""
    raise NotImplementedError


_VERBS: dict[str, tuple[Any, Effect]] = {
    verb.__name__: (verb, "idempotent" if verb in (write, retract) else "read")
    for verb in (search, read, related, write, retract)
}

MEMORY_TOOLS = [f"{layer}.{verb}" for layer in get_args(Layer) for verb in _VERBS]


def memory_tool(name: str) -> Tool:
    layer: Any
    layer, verb = name.split(".")
    function, effect = _VERBS[verb]
    declared = tool_in(tool(name, effect=effect)(function))
    assert declared is not None
    description = declared.spec.description.format(_WHAT[layer])
    if name == "knowledge.write":
        description += f" Write a summary that stands alone, of at most {SUMMARY_CHARACTERS} characters."
    return replace(
        declared, spec=declared.spec.model_copy(update={"layer": layer, "description": description})
    )

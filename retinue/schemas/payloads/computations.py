"""Asks for pure work on values that are stored, or that are too much for a workflow task."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from pydantic import Field

from retinue.schemas.base import Frozen, Template, omitted
from retinue.schemas.payloads.calls import Messages, Pinning, Request
from retinue.schemas.payloads.journal import Write
from retinue.schemas.payloads.transcript import Part
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import Value


class Evaluate(Request):
    activity = "evaluate"

    template: Template
    names: dict[str, Value]
    optional_fields: list[str] = Field(default_factory=list)
    explain: bool = False
    secret_fields: list[str] = Field(default_factory=list)


class Join(Request):
    """Makes one mapping of `mappings` and `fields`; or, from one keyed by position, a list."""

    activity = "join"

    mappings: list[Value] = Field(default_factory=list)
    fields: dict[str, Value] = Field(default_factory=dict)
    as_list: bool = False

    @property
    def parts(self) -> list[Value]:
        return [*self.mappings, *self.fields.values()]

    def apply(self, data_of: Callable[[Value], Any]) -> Any:
        joined = {key: data for mapping in self.mappings for key, data in data_of(mapping).items()}
        joined |= {key: data_of(value) for key, value in self.fields.items()}
        return [joined[key] for key in sorted(joined, key=int)] if self.as_list else joined


class Adapt(Request):
    """Asks for the part of a stored input that a tool takes."""

    activity = "adapt"

    value: Value
    spec: ToolSpec


class NormalizeArguments(Request):
    """Asks how a tool would take some arguments: `"10.50"` as 10.5, say. The reply is a `ToolReply`."""

    activity = "understand"

    tool: str
    arguments: Value
    pinning: Pinning | None = omitted(None)
    waits: bool = omitted(False)
    """A worker that lacks the pinned tool leaves the request to others."""


class Match(Request):
    """Asks why a stored value does not fit a schema. The reply is empty if it does."""

    activity = "match"

    value: Value
    json_schema: JsonSchema


class Store(Request):
    activity = "store"

    data: Any
    seals: bool = omitted(False)
    """It is to be encrypted even if the team has no secrets."""


class Fetch(Request):
    activity = "fetch"

    value: Value


class Slice(Request):
    """Asks for as many items of a stored list as fit a payload."""

    activity = "slice"

    value: Value
    start: int


class Page(Frozen):
    total: int | None
    """None if the value is not a list."""
    items: list[Value]


class StoreMessages(Request):
    activity = "store_messages"

    parts: list[Part]


class StoreWrites(Request):
    activity = "store_writes"

    entries: list[Write]


class FindWrites(Request):
    """Asks for the entries of some stored pages of the journal that are part of any of `works`."""

    activity = "find_writes"

    pages: list[Value]
    works: list[str]
    signature: str | None


class NewestWrites(Request):
    """Asks for the next `Batch` of the writes to undo, from some stored pages of the journal."""

    activity = "newest_writes"

    pages: list[Value]
    paths: list[str] | None
    before: datetime | None


class PlanCompaction(Request):
    activity = "plan_compaction"

    messages: Messages
    room_bytes: int
    material_bytes: int


class ReadResult(Request):
    """Asks for part of a tool result that a transcript holds. The reply is what the agent is told."""

    activity = "read_result"

    messages: Messages
    result_id: str
    offset: int
    limit_bytes: int

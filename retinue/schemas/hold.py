"""Holds and their answers. A hold is the only way in which a task waits for a person."""

import shlex
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints

from retinue.schemas.base import Frozen, Section, omitted
from retinue.schemas.errors import Failure
from retinue.schemas.limits import INLINE_BYTES, in_units
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import encode_given

HoldKind = Literal["approval", "budget", "failure", "in_doubt", "question"]
Decision = Literal["approve", "reject", "retry", "resolve"]

# A write in doubt takes no `approve`: someone who saw that the payment went through would press it.
DECISIONS: dict[HoldKind, list[Decision]] = {
    "approval": ["approve", "reject"],
    "budget": ["approve", "reject"],
    "failure": ["retry", "resolve", "reject"],
    "in_doubt": ["retry", "resolve", "reject"],
    "question": ["resolve", "reject"],
}

HOLD_SECONDS = 7 * 86400
"""How long each tier of approvers has, by default."""

REFUSED = "refused"
"""The type of the error with which the update `answer` fails."""

CLOSED = "the hold is closed"
HOLD_MEMO = "hold "
"""Each open hold is in a memo of its workflow, so listing them needs neither ClickHouse nor a worker."""


class Hold(Frozen):
    hold_id: str
    """The id to answer the hold with: the workflow's id, a colon, and a part that no other hold has."""
    trace_id: str
    """The id of the task that waits."""
    team: str
    """The name of the team that opened the hold."""
    under: list[str] = Field(default_factory=list)
    """For a sub-team's hold, the teams above it."""
    tenant: str
    """The tenant that the task belongs to."""
    kind: HoldKind
    """Why the task waits: `approval`, `budget`, `failure`, `in_doubt` or `question`."""
    step: str
    """The step that waits."""
    summary: str
    """What the person is asked to decide, as text."""
    decisions: list[Decision]
    """The answers that this hold accepts."""
    approvers: list[str]
    """The people who may answer until `deadline`. If the list is empty, anyone may."""
    opened_at: datetime
    """When the hold was opened."""
    deadline: datetime
    """When the current approvers' time runs out."""
    top_up: dict[str, int | float] = Field(default_factory=dict)
    """For a budget hold, the fewest extra `tokens` or `usd` that let the next call fit."""
    arguments: Any = None
    """The full arguments of the tool call. This and `data_schema` come from `Client.hold`, not from a list of holds."""
    data_schema: JsonSchema | None = None
    """The schema that the `data` of a `resolve` has to match."""
    correctable: JsonSchema | None = omitted(None)
    """The schema of the `arguments` that an approver may correct. It comes only from `Client.hold`."""
    undo: Literal["", "acted", "result", "call"] = omitted("")
    """In an undo, what is asked: whether a write `acted`, that and its `result`, or about the undo's own `call`."""

    @property
    def needs_data(self) -> bool:
        """Whether `resolve` has to come with `data`. In an undo, it does only if the write's result is asked for."""
        return self.undo in ("", "result")

    def asks(self, name: str) -> bool:
        """Whether this person may answer the hold now."""
        return not self.approvers or name.casefold() in map(str.casefold, self.approvers)

    @property
    def how_to_answer(self) -> str:
        """A text that says who may answer and until when, with the command for each decision."""
        top_up = "".join(f" --{unit} {amount}" for unit, amount in self.top_up.items())
        data = " --data " + ("TEXT" if self.kind == "question" else "JSON")
        options = {"approve": top_up, "resolve": data if self.needs_data else ""}
        commands = [
            f"retinue {name} {shlex.quote(self.hold_id)}{options.get(name, '')}" for name in self.decisions
        ]
        who = " or ".join(self.approvers) or "Anyone"
        return "\n".join([f"{who} may answer until {self.deadline:%Y-%m-%d %H:%M:%S} UTC:", *commands])


class Answer(Section):
    """The argument of the update `answer`."""

    hold_id: str
    decision: str
    by: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
    note: str | None = Field(None, max_length=4000)
    data: Any = None
    tokens: int | None = Field(None, ge=0, le=10**15)
    usd: float | None = Field(None, ge=0, le=10**9)
    arguments: dict[str, Any] | None = omitted(None)
    """With `approve`, the arguments that are to replace those of the call. The others stay."""

    def within_limits(self) -> Self:
        for name, given in (("data", self.data), ("arguments", self.arguments)):
            if len(encode_given(given)) > INLINE_BYTES:
                raise Failure("too_large", f"`{name}` is over {in_units(INLINE_BYTES)}, which is the limit")
        return self


def holds_in(memos: Mapping[str, Any]) -> list[Hold]:
    found = [Hold.model_validate(memo) for key, memo in memos.items() if key.startswith(HOLD_MEMO) and memo]
    return sorted(found, key=lambda hold: (hold.opened_at, hold.step))


def why_closed(decision: str, by: str) -> str:
    endings = {
        "timeout": "it timed out",
        "cancelled": "its step was stopped",
        "lapsed": "it is no longer needed",
    }
    return f"{CLOSED}: {endings.get(decision, f'{by} has already answered `{decision}`')}"


def unescape_hold_id(hold_id: str) -> str:
    """Restore a hold id that was copied from a notice. Notices replace `@`, which would mention someone."""
    return hold_id.replace("＠", "@")


def task_id_of(hold_id: str) -> str:
    return hold_id.rpartition(":")[0]

"""All that a task knows, as one serialisable value.

It is a tree. A `Track` is a list of steps being run, a `Frame` is its current step, and a frame's
progress may hold further tracks.
"""

from datetime import date, datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from retinue.schemas.base import Mutable
from retinue.schemas.calls import ModelReply, Round, ToolReply
from retinue.schemas.definition import Definition
from retinue.schemas.envelope import Envelope, Error, Priority, Spend
from retinue.schemas.hold import Answer, Hold
from retinue.schemas.steps import HoldSettings
from retinue.schemas.steward import Amount
from retinue.schemas.triage import Cause
from retinue.schemas.value import NONE, Value
from retinue.workflows.budget import Purse
from retinue.workflows.chain import Chain
from retinue.workflows.conversation import Conversation
from retinue.workflows.repetition import Repetition
from retinue.workflows.retry import Attempts


class Track(Mutable):
    previous: Value
    index: int = 0
    frame: "Frame | None" = None
    approval: str = ""
    """The hold of the last approval in this list. The writes that follow are recorded under it."""


def _new_track() -> Track:
    return Track(previous=NONE)


class Call(Mutable):
    """One tool call, over all its attempts."""

    kind: Literal["call"] = "call"
    attempts: Attempts = Field(default_factory=Attempts)
    hold_id: str = ""
    """The hold in which a person let the next attempt go ahead."""
    cleared_in: str = ""
    """The chain in which a person found that the call has not acted. A later reset voids that."""


class Setback(Mutable):
    """A failure of an agent, while what follows from it is being decided."""

    error: Error
    cause: Cause
    by: str = "rules"
    reason: str = ""
    question: str = ""
    plan: str = ""
    aside: Track = Field(default_factory=_new_track)


class Turn(Mutable):
    """An agent's work on one step."""

    kind: Literal["turn"] = "turn"
    model_index: int = 0
    attempts: Attempts = Field(default_factory=Attempts)
    conversation: Conversation = Field(default_factory=Conversation)
    answer: ModelReply | None = None
    """A reply that awaits judgement."""
    round: Round | None = None
    """A reply whose tool calls are being made."""
    call: Call | None = None
    tool_rounds: int = 0
    repetition: Repetition = Field(default_factory=Repetition)
    ran: list[str] = Field(default_factory=list)
    record: dict[str, list[str]] = Field(default_factory=dict)
    """The results of the calls that changed something, by signature, in order."""
    occurrences: dict[str, int] = Field(default_factory=dict)
    """How far into each list of the record the agent is, since an answer was last refused."""
    declined: dict[str, str] = Field(default_factory=dict)
    """What the agent was told of each call that was not approved, by signature. Nobody is asked twice."""
    setback: Setback | None = None
    second_chance: bool = False
    """`triage` has once renewed its attempts."""
    troubled: bool = False
    barred_since: datetime | None = None


class Branch(Mutable):
    track: Track
    names: dict[str, Value] = Field(default_factory=dict)


class FanOut(Mutable):
    """A `parallel` or a `for_each`."""

    kind: Literal["fan_out"] = "fan_out"
    tolerate: int
    items: Value = NONE
    started: int = 0
    open: dict[int, Branch] = Field(default_factory=dict)
    failures: list[dict[str, str]] = Field(default_factory=list)
    error: Error | None = None
    """Set once the step is bound to fail. Calls under way finish, and no other starts."""
    results: dict[str, Value] = Field(default_factory=dict)
    spilled: list[Value] = Field(default_factory=list)
    """Earlier results, stored in groups."""
    held_bytes: int = 0
    total_bytes: int = 0


class Pass(Mutable):
    """The case of a `switch`, or the round of a `repeat`, that is being run."""

    kind: Literal["pass"] = "pass"
    number: int
    track: Track


class Frame(Mutable):
    args: Value = NONE
    started_at: datetime
    spend: Spend = Field(default_factory=Spend)
    progress: Annotated[Call | Turn | FanOut | Pass, Field(discriminator="kind")] | None = None


class Waiting(Mutable):
    """A hold, from when its step opens it until that step has read the answer."""

    hold: Hold
    settings: HoldSettings
    subject: str
    """Whose budget has run out, or which attempt is in doubt."""
    step: str
    agent: str
    aside: Track = Field(default_factory=_new_track)
    tier: int | None = None
    """None until it is shown to people."""
    answer: Answer | None = None
    late: ToolReply | None = None

    @property
    def is_open(self) -> bool:
        return self.tier is not None and self.answer is None

    @property
    def listed(self) -> Hold:
        """Without what may be large or sensitive."""
        return self.hold.model_copy(update={"arguments": None, "data_schema": None})


class Doubt(Mutable):
    """A write whose outcome is not known yet."""

    step: str
    path: str
    agent: str
    tool: str
    facts: dict[str, Any]
    recorded: bool = False
    """The ledger has it as `in_doubt`."""
    outcome: ToolReply | None = None


class TeamLease(Mutable):
    """The task may spend `held`, on top of what it has `booked` with the steward."""

    holder: str = ""
    number: int = 0
    booked: Amount = Amount()
    held: Amount = Amount()
    day: date | None = None


class TaskState(Mutable):
    format: Literal[1] = 1
    definition: Definition
    version: str
    priority: Priority
    started_at: datetime
    chain: Chain
    purse: Purse
    agent_purses: dict[str, Purse]
    names: dict[str, Value] = Field(default_factory=dict)
    track: Track
    """The flow, and then `finally`."""
    outcome: Envelope | None = None
    """Set when the flow has ended. Its data is in `result`."""
    result: Value = NONE
    warnings: list[str] = Field(default_factory=list)
    was_reset: bool = False
    holds: dict[str, Waiting] = Field(default_factory=dict)
    """By the path of the step that waits."""
    holds_opened: int = 0
    closed_holds: dict[str, Answer] = Field(default_factory=dict)
    rejection: Answer | None = None
    doubts: dict[str, Doubt] = Field(default_factory=dict)
    lease: TeamLease = Field(default_factory=TeamLease)
    deadline_is_near: bool = False

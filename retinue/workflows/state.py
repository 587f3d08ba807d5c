"""All that a task knows, as one serialisable value.

It is a tree. A `Track` is a list of steps being run, a `Frame` is its current step, and a frame's
progress may hold further tracks.
"""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from retinue.schemas.base import Mutable
from retinue.schemas.calls import ModelReply, Round
from retinue.schemas.definition import Definition
from retinue.schemas.envelope import Envelope, Error, Priority, Spend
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


class Call(Mutable):
    """One tool call, over all its attempts."""

    kind: Literal["call"] = "call"
    attempts: Attempts = Field(default_factory=Attempts)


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


class Branch(Mutable):
    track: Track
    names: dict[str, Value] = Field(default_factory=dict)


class FanOut(Mutable):
    """A `parallel` or a `for_each`."""

    kind: Literal["fan_out"] = "fan_out"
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

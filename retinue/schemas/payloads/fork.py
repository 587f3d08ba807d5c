"""How a task may differ from a plain run of its team: as a fork of another, or as a row of a batch."""

from typing import Literal

from pydantic import Field

from retinue.schemas.base import Frozen, omitted
from retinue.schemas.payloads.effects import Effects
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.values.value import Value

Trial = Literal["live", "dry", "stress", "unguarded"]
"""A trial asks nobody, uses no cached answer and trips no breaker.

A `dry` one also changes nothing. `stress` and `unguarded` change only memory, and `unguarded` also skips the
guards on answers.
"""

STRESS_TRIALS = ("stress", "unguarded")


class Reuse(Frozen):
    """What one step gave in the original."""

    subject: str
    """Its kind, and its agent or tool. A step that is now something else runs."""
    result: Value
    names: dict[str, Value] = Field(default_factory=dict)
    edited: bool = False


class Fork(Frozen):
    of: str
    root: str
    """The `task_id` of the first original."""
    case: str
    """The owner of its case memory, which is filled before the task has an id."""
    reuse: dict[str, Reuse]
    """By path."""
    acted: list[str]
    """The tools and topics with which the first original, or any fork of it, has or may have acted."""
    effects: Effects = Field(default_factory=Effects)
    """How their calls ended."""
    undone_keys: list[str] = omitted([])
    """The idempotency keys of their writes that were undone, under which no new call may be made."""
    standing_keys: list[str] = omitted([])
    """Those of their idempotent calls that stand. The fork may repeat such a call, and then must not undo it."""


class BatchBudget(Budget):
    """What the tasks that share an `id` may spend together."""

    id: str = Field(min_length=1, max_length=100)

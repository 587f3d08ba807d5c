"""What passes between a task and a workflow that works for it: a sub-team, or a repair.

Amounts are running totals, so that two signals that cross can be taken in either order.
"""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from retinue.schemas.base import Frozen, omitted, stored_as
from retinue.schemas.bus import Header
from retinue.schemas.envelope import Envelope, Error, Priority, Spend
from retinue.schemas.hold import Hold
from retinue.schemas.payloads.calls import RunId
from retinue.schemas.payloads.coordination import Amount
from retinue.schemas.payloads.effects import Effects
from retinue.schemas.payloads.fork import Trial
from retinue.schemas.payloads.history import History, RoundTurns
from retinue.schemas.payloads.journal import Writes, WriteSummary
from retinue.schemas.secrets import Secrets
from retinue.schemas.signal import Wait
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.definition import SharedDefinition, ToolSpec
from retinue.schemas.undo import UndoOutcome
from retinue.schemas.values.value import NONE, Value

CHILD_MEMO = "works for"
"""Marks a child `Task`, and names the task that it is part of."""

WAITING_MEMO = "sub-teams waiting"
"""The ids of a task's children that have holds open, so that finding those needs no worker."""


ToolUse = Literal["memory", "live", "write"]
"""What a task's calls have done, which decides what the caches may give it."""


class Rework(Frozen):
    """Makes a child a repair, in which one agent does its step again."""

    agent: str
    note: str
    names: dict[str, Value]
    writes: list[WriteSummary]
    """The step's writes, under engine revision 1."""
    work: str = omitted("")
    """The name of the step's work in the journal."""


class ChildContext(Frozen):
    """The part of a `ChildInput` that the child keeps as it is."""

    path: str
    under: list[str]
    """The teams above the child, the top one first."""
    approval: str
    secretive: bool
    """The child's input may hold a sensitive tool's result."""
    made: list[str]
    """Under engine revision 1, the signatures of the writes that earlier tries at this work have made."""
    rework: Rework | None = None
    smallest_budget: Budget | None = omitted(None)
    """The smallest of the budgets that the child's spend counts against in the teams above."""
    works: list[str] = omitted([])
    """The names of the parent's pieces of work that the child is part of."""
    earlier_tries: list[str] = omitted([])
    """The names of the pieces of work that came before. Repeating one of their writes needs an approval."""
    stream: str = omitted("")
    """Set if the child's result is an answer that a caller follows."""
    ancestors: list[RunId] = omitted([])
    """The runs above the parent."""


class RunMode(Frozen):
    """Whether a task is a fork, a trial or an undo. It passes that on to its children."""

    trial: Trial | None = None
    fork_of: str = ""
    undo_of: str = omitted("")
    root: str = ""
    case: str = ""
    acted: list[str] = Field(default_factory=list)
    """What a fork's original has done: tools, topics, and the holds of approvals that are reused."""

    @property
    def is_dry(self) -> bool:
        return self.trial not in (None, "live")

    @property
    def is_guarded(self) -> bool:
        return self.trial != "unguarded"

    def skips(self, spec: ToolSpec) -> bool:
        if spec.layer is None:
            return self.is_dry and spec.acts
        return self.trial == "dry" and spec.effect != "read" and spec.layer in ("private", "knowledge")


class ChildInput(Frozen):
    """The second argument of a child `Task`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    definition: SharedDefinition
    version: str
    input: Value
    context: ChildContext = stored_as("terms")
    trace_id: str
    task_id: str
    tenant: str
    secret: str
    priority: Priority
    was_reset: bool
    header: Header | None
    as_of: dict[str, int]
    tool_use: list[ToolUse]
    secrets: Secrets
    mode: RunMode = stored_as("manner")
    revision: int = omitted(1)
    history: History | None = omitted(None)
    """In a conversation, what the child's agents remember."""
    earlier_writes: Writes | None = omitted(None)
    undone: dict[str, UndoOutcome] = omitted({})
    sharers: dict[str, list[str]] = omitted({})
    private: dict[str, Any] = omitted({})
    parent_run_id: str = omitted("")
    """The run that made this input. After a reset, Temporal may start a child with it again, for another run."""


class ChildResult(Frozen):
    envelope: Envelope
    """The envelope's data is in `result`."""
    result: Value = NONE
    writes: list[WriteSummary]
    """The child's writes, under engine revision 1."""
    journal: Writes = Field(default_factory=Writes)
    effects: Effects = Field(default_factory=Effects)
    loops_told: list[str]
    secrets: Secrets
    tool_use: list[ToolUse]
    chain_id: str
    seq: int
    head: str
    turns: dict[str, RoundTurns] = omitted({})
    """What the child's agents are to remember of this round."""
    undone: dict[str, UndoOutcome] = omitted({})
    sharers: dict[str, list[str]] = omitted({})
    more_standing: int = omitted(0)
    signals_taken: list[str] = omitted([])
    """The identities of those that the parent passed down, and that a step has used."""


class ChildReport(Frozen):
    """The argument of the signal `statement`, from child to parent."""

    child: str
    spent: Spend = Field(default_factory=Spend)
    returned: Amount = Amount()
    asked: int = 0
    need: Spend | None = None
    """What the child's request number `asked` is for, until that is answered."""
    holds: list[Hold] = Field(default_factory=list)
    waits: list[Wait] = omitted([])
    ending: ChildResult | None = None

    @property
    def is_waiting(self) -> bool:
        return bool(self.holds or self.waits)


class LoanReply(Frozen):
    """The argument of the signal `allowance`, from parent to child."""

    answered: int
    granted: Amount
    refusal: Error | None = None

"""All that a task knows, as one serialisable value.

It is a tree. A `Track` is a list of steps being run, a `Frame` is its current step, and a frame's
progress may hold further tracks.
"""

from typing import Any, Literal

from pydantic import model_validator
from temporalio import workflow

from retinue.schemas.bus import broadcast_id
from retinue.schemas.envelope import Meta
from retinue.schemas.payloads.effects import Effects
from retinue.schemas.stream import stream_id
from retinue.schemas.team_file.budget import Budget, smallest
from retinue.schemas.team_file.contract import USER
from retinue.workflows.state import parts
from retinue.workflows.state.journal import Work

MOVED_TO_THE_JOURNAL = {"doubts": "unconfirmed", "effects": "effects"}
"""The fields that release 0.1.0 stored at the top of the state, and their names in the journal."""


class TaskState(
    parts.OriginPart,
    parts.ProgressPart,
    parts.RecordPart,
    parts.BudgetPart,
    parts.HoldsPart,
    parts.CallsPart,
    parts.UndoPart,
    parts.WaitsPart,
    parts.MemoryPart,
    parts.ContextPart,
    parts.AgentsPart,
    parts.FunctionsPart,
):
    """The parts side by side, and what can be worked out from several of them."""

    format: Literal[1] = 1

    @model_validator(mode="before")
    @classmethod
    def _move_released_fields(cls, stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        moved = {new: stored[old] for old, new in MOVED_TO_THE_JOURNAL.items() if old in stored}
        return stored | {"journal": moved} if moved else stored

    @property
    def flow_work(self) -> Work:
        """The work that the fallback takes over."""
        is_listed = self.parent is not None or self.definition.team.fallback is not None
        return Work(
            f"flow {self.parent.path if self.parent else ''}", listed=self.writes if is_listed else None
        )

    @property
    def outer_works(self) -> tuple[Work, ...]:
        """In a child, the parent's pieces of work that the child is part of."""
        return tuple(map(Work, self.parent.works if self.parent else ()))

    @property
    def seconds_allowed(self) -> float | None:
        """The task's time limit: the team's deadline or that of the message that started it, if sooner."""
        if self.mode.undo_of:
            return None
        due = self.header.deadline if self.header and not self.parent else None
        limits = [self.definition.team.deadline, (due - self.started_at).total_seconds() if due else None]
        return min((limit for limit in limits if limit is not None), default=None)

    @property
    def employer(self) -> str:
        """The team that a child works for. A repair works for its own."""
        return self.parent.under[-1] if self.parent and not self.parent.rework else self.chain.team

    @property
    def has_anchors(self) -> bool:
        are_asked_for = self.definition.team.conversation.anchors or self.revision == 1
        return self.definition.has_contracts or (self.conversation is not None and are_asked_for)

    @property
    def sender(self) -> str:
        """Who gave the task. A message from outside can name any sender, so that name does not count."""
        if self.parent is not None:
            return self.employer
        is_a_teams = self.header and not self.header.trace_id.startswith(broadcast_id("", "default"))
        return self.header.sender if self.header and is_a_teams else USER

    @property
    def stream(self) -> str:
        """The id of the stream that the answer's text goes to, or "" if nobody has asked for one."""
        if self.parent is not None:
            return self.parent.stream
        if self.conversation is None:
            return stream_id(self.chain.task_id) if self.streams else ""
        message = self.conversation.message
        return stream_id(self.chain.task_id, message.id) if message and message.stream else ""

    @property
    def shares_a_budget(self) -> bool:
        return bool(self.definition.team.budget.periods or self.batch)

    @property
    def top_team(self) -> str:
        return self.parent.under[0] if self.parent and self.parent.under else self.chain.team

    def smallest_budget(self, agent: str = "") -> Budget:
        """The smallest of all the budgets that a call counts against."""
        own = self.agent_accounts[agent].budget if agent else None
        above = self.parent.smallest_budget if self.parent else None
        periods = self.definition.team.budget.periods.values()
        return smallest(
            [it for it in (own, self.account.budget, *periods, self.batch, above) if it is not None]
        )

    def all_effects(self) -> Effects:
        """The task's effects, including possible ones: a retried attempt still running, or a run before a reset."""
        effects = self.journal.effects.model_copy(deep=True)
        for unconfirmed in self.journal.unconfirmed.values():
            if unconfirmed.retried:
                effects.note(unconfirmed.tool, unconfirmed.path, None)
        if self.was_reset:
            for spec in self.definition.acting_tools():
                if spec.name not in effects.acted and not self.mode.skips(spec):
                    effects.note(spec.name, "(before the reset)", None)
        return effects

    def meta(self, **others: Any) -> Meta:
        seconds = (workflow.now() - self.started_at).total_seconds()
        return Meta.of(self.account.spent, seconds, undone=self.undone, standing=self.standing, **others)

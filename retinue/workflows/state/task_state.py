"""All that a task knows, as one serialisable value.

It is a tree. A `Track` is a list of steps being run, a `Frame` is its current step, and a frame's
progress may hold further tracks.
"""

from datetime import date, datetime
from typing import Any, Literal

from pydantic import Field, model_validator
from temporalio import workflow

from retinue.schemas.base import Mutable
from retinue.schemas.bus import Header, broadcast_id
from retinue.schemas.conversation import Response, Utterance
from retinue.schemas.envelope import Envelope, Error, Meta, Priority, Spend
from retinue.schemas.hold import Answer, Hold
from retinue.schemas.memory import Draft
from retinue.schemas.payloads.calls import ToolReply
from retinue.schemas.payloads.child_protocol import ChildContext, RunMode, ToolUse
from retinue.schemas.payloads.coordination import Amount
from retinue.schemas.payloads.effects import Effects
from retinue.schemas.payloads.fork import BatchBudget, Reuse
from retinue.schemas.payloads.history import History
from retinue.schemas.payloads.journal import WriteSummary
from retinue.schemas.team_file.budget import Budget, smallest
from retinue.schemas.team_file.contract import USER, Anchor
from retinue.schemas.team_file.definition import SharedDefinition
from retinue.schemas.team_file.steps import HoldSettings
from retinue.schemas.team_file.verdict import Repair
from retinue.schemas.value import NONE, Value
from retinue.workflows.policy.budget import BudgetAccount
from retinue.workflows.runtime.chain import Chain
from retinue.workflows.state.frames import Track, new_track
from retinue.workflows.state.journal import Journal, PendingCall, Work

_WARNINGS = _REPAIRS = 20

MOVED_TO_THE_JOURNAL = {"doubts": "unconfirmed", "effects": "effects"}
"""The fields that release 0.1.0 stored at the top of the state, and their names in the journal."""


class HoldState(Mutable):
    """A hold, from when its step opens it until that step has read the answer."""

    hold: Hold
    settings: HoldSettings
    subject: str
    """Whose budget has run out, or which attempt is in doubt."""
    step: str
    agent: str
    aside: Track = Field(default_factory=new_track)
    tier: int | None = None
    """The index of the tier of approvers being asked. None until the hold is shown to people."""
    answer: Answer | None = None
    late: ToolReply | None = None
    is_secret: bool = False
    """True if the answer's `data` stands for a sensitive tool's result."""

    @property
    def is_open(self) -> bool:
        return self.tier is not None and self.answer is None

    @property
    def listed(self) -> Hold:
        """The hold as it is listed, without the fields that may be large or sensitive."""
        return self.hold.model_copy(update={"arguments": None, "data_schema": None})


class TeamLease(Mutable):
    """A task's lease on the team's budgets. It may spend `held`, beyond what it has reported as `booked`."""

    holder: str = ""
    number: int = 0
    booked: Amount = Amount()
    held: Amount = Amount()
    day: date | None = None


class Loan(Mutable):
    """A child's loan. It may spend what its parent has `granted`, less what it has `returned`."""

    granted: Amount = Amount()
    returned: Amount = Amount()
    settled_tokens: int = 0
    """The tokens that the child had spent when it last returned the unused part."""
    asked: int = 0
    need: Spend | None = None
    """The amount that the child has asked for, until its parent answers."""
    refusal: Error | None = None

    def unused(self, purse: BudgetAccount) -> Amount:
        return self.granted - self.returned - Amount.of(purse.spent, *purse.reserved)

    def give_back(self, purse: BudgetAccount) -> None:
        self.returned += self.unused(purse).at_least_zero()
        self.settled_tokens = purse.spent.tokens

    def is_settled(self, purse: BudgetAccount) -> bool:
        return self.unused(purse).tokens <= 0 and self.settled_tokens == purse.spent.tokens


class ReviewSample(Mutable):
    """A result that was drawn for review."""

    step: str
    author: str
    risk: str
    names: dict[str, Value]
    """The values that the author's and the reviewers' expressions read, as they were when it was drawn."""
    output: Value
    writes: list[WriteSummary]
    """Under engine revision 1, the step's writes."""
    tracks: dict[str, Track]
    """The progress of each reviewer that has not finished."""
    objections: list[str] = Field(default_factory=list)
    repair: Track


class QueuePlace(Mutable):
    """A task's place in the queue for one value of `exclusive`."""

    key: str
    value: str
    behind: str = ""
    is_first: bool = False


class ServerLimits(Mutable):
    """What a model's server has said of its limits, in refusing a request."""

    context_tokens: int | None = None
    max_tokens: int | None = None


class AnchorBook(Mutable):
    counts: dict[str, int] = Field(default_factory=dict)
    recent: list[Anchor] = Field(default_factory=list)
    pending: list[Draft] = Field(default_factory=list)
    """The anchors that are not yet stored in case memory."""


class ConversationState(Mutable):
    """The state of a conversation. Nothing in it grows with the number of rounds."""

    inbox: list[Utterance] = Field(default_factory=list)
    responses: dict[str, Response] = Field(default_factory=dict)
    forgotten: list[str] = Field(default_factory=list)
    rounds: int = 0
    since: datetime | None = None
    """When the last round began, or ended."""
    events: list[Anchor] = Field(default_factory=list)
    """The anchors of the last few answers."""
    failed_in: int = 0
    is_ending: bool = False
    may_be_failed: bool = True
    """Whether a message may have its round fail, as some from `retinue stress` do."""
    asked_about: Value = NONE
    """The message about which the user was asked back."""
    options: list[Anchor] = Field(default_factory=list)

    # The round under way.
    message: Utterance | None = None
    stage: Literal["heard", "understood", "working"] = "heard"
    spent: Spend = Field(default_factory=Spend)
    gate: Track = Field(default_factory=new_track)
    refers_to: list[str] = Field(default_factory=list)
    clarification: str = ""
    """The message, if it answers "what should I do?"."""
    writes: list[WriteSummary] = Field(default_factory=list)
    """Under engine revision 1, the round's writes."""
    must_fail: bool = False
    question: str = ""
    is_vague: bool = False
    answer: Anchor | None = None
    response: Response | None = None

    @property
    def work(self) -> Work:
        """The work of the round under way."""
        return Work("round", listed=self.writes)


class TaskState(Mutable):
    format: Literal[1] = 1
    revision: int = 1
    """The engine revision, pinned when the task began. Release 0.1.0 stored none, hence the default."""
    definition: SharedDefinition
    version: str
    priority: Priority
    created_at: datetime
    started_at: datetime
    """When a worker first ran the task."""
    header: Header | None = None
    chain: Chain
    purse: BudgetAccount
    agent_purses: dict[str, BudgetAccount]
    names: dict[str, Value] = Field(default_factory=dict)
    track: Track
    """The position in the flow, later in the fallback, and last in `finally`."""
    failure: Error | None = None
    flow_has_ended: bool = False
    outcome: Envelope | None = None
    """Set when only `finally` is left. Its data is in `result`."""
    result: Value = NONE
    warnings: list[str] = Field(default_factory=list)
    was_reset: bool = False
    holds: dict[str, HoldState] = Field(default_factory=dict)
    """The task's holds, by the path of the step that waits."""
    holds_opened: int = 0
    closed_holds: dict[str, Answer] = Field(default_factory=dict)
    rejection: Answer | None = None
    asking: dict[str, PendingCall] = Field(default_factory=dict)
    journal: Journal = Field(default_factory=Journal)
    lease: TeamLease = Field(default_factory=TeamLease)
    deadline_is_near: bool = False
    place: QueuePlace | None = None
    writes: list[WriteSummary] = Field(default_factory=list)
    """Under engine revision 1, the writes of a task that has a fallback or a parent."""
    samples: dict[str, ReviewSample] = Field(default_factory=dict)
    repairs: list[Repair] = Field(default_factory=list)
    loops_told: list[str] = Field(default_factory=list)
    as_of: dict[str, int] = Field(default_factory=dict)
    """The last commit of each knowledge base that the task may see."""
    tool_use: list[ToolUse] = Field(default_factory=list)
    recorded_texts: dict[str, bool] = Field(default_factory=dict)
    """The names of the parts of prompts that the ledger has, the least recently used first."""
    anchors: AnchorBook = Field(default_factory=AnchorBook)
    role_states: dict[str, str] = Field(default_factory=dict)
    dispatches: int = 0
    have_answered: list[str] = Field(default_factory=list)
    talk: ConversationState | None = None
    history: History | None = None
    """The agents' histories. Set only in a conversation and in its sub-teams."""
    server_limits: dict[str, ServerLimits] = Field(default_factory=dict)
    manner: RunMode = RunMode()
    reuse: dict[str, Reuse] = Field(default_factory=dict)
    batch: BatchBudget | None = None
    terms: ChildContext | None = None
    """What the parent has passed down. This field, `loan` and `recalled` are used only in a child."""
    loan: Loan = Field(default_factory=Loan)
    recalled: bool = False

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
        is_listed = self.terms is not None or self.definition.team.fallback is not None
        return Work(
            f"flow {self.terms.path if self.terms else ''}", listed=self.writes if is_listed else None
        )

    @property
    def outer_works(self) -> tuple[Work, ...]:
        """In a child, the parent's pieces of work that the child is part of."""
        return tuple(map(Work, self.terms.works if self.terms else ()))

    @property
    def seconds_allowed(self) -> float | None:
        """The task's time limit: the team's deadline or that of the message that started it, if sooner."""
        due = self.header.deadline if self.header and not self.terms else None
        limits = [self.definition.team.deadline, (due - self.started_at).total_seconds() if due else None]
        return min((limit for limit in limits if limit is not None), default=None)

    @property
    def employer(self) -> str:
        """The team that a child works for. A repair works for its own."""
        return self.terms.under[-1] if self.terms and not self.terms.rework else self.chain.team

    @property
    def has_anchors(self) -> bool:
        are_asked_for = self.definition.team.conversation.anchors or self.revision == 1
        return self.definition.has_contracts or (self.talk is not None and are_asked_for)

    @property
    def sender(self) -> str:
        """Who gave the task. A message from outside can name any sender, so that name does not count."""
        if self.terms is not None:
            return self.employer
        is_a_teams = self.header and not self.header.trace_id.startswith(broadcast_id("", "default"))
        return self.header.sender if self.header and is_a_teams else USER

    @property
    def shares_a_budget(self) -> bool:
        return bool(self.definition.team.budget.periods or self.batch)

    @property
    def top_team(self) -> str:
        return self.terms.under[0] if self.terms and self.terms.under else self.chain.team

    def smallest_budget(self, agent: str = "") -> Budget:
        """The smallest of all the budgets that a call counts against."""
        own = self.agent_purses[agent].budget if agent else None
        above = self.terms.smallest_budget if self.terms else None
        periods = self.definition.team.budget.periods.values()
        return smallest(
            [it for it in (own, self.purse.budget, *periods, self.batch, above) if it is not None]
        )

    def all_effects(self) -> Effects:
        """The task's effects, including possible ones: a retried attempt still running, or a run before a reset."""
        effects = self.journal.effects.model_copy(deep=True)
        for doubt in self.journal.unconfirmed.values():
            if doubt.retried:
                effects.note(doubt.tool, doubt.path, None)
        if self.was_reset:
            for spec in self.definition.acting_tools():
                if spec.name not in effects.acted and not self.manner.skips(spec):
                    effects.note(spec.name, "(before the reset)", None)
        return effects

    def note_use(self, *uses: ToolUse) -> None:
        self.tool_use = sorted({*self.tool_use, *uses})

    def meta(self, **others: Any) -> Meta:
        return Meta.of(self.purse.spent, (workflow.now() - self.started_at).total_seconds(), **others)

    def list_repair(self, repair: Repair) -> None:
        self.repairs = [*self.repairs, repair][:_REPAIRS]

    def list_warning(self, message: str) -> None:
        if message not in self.warnings and len(self.warnings) < _WARNINGS:
            self.warnings.append(message)

"""The parts of a task's state, each with the one folder of `workflows/` that may change it.

Any module may read any part. Apart from its owner, only `task/start.py`, which creates the state, and the
part's own methods assign to it. A test holds the code to that.
"""

from datetime import date, datetime
from typing import Any, ClassVar

from pydantic import Field

from retinue.schemas.base import Mutable, omitted, stored_as
from retinue.schemas.bus import Header
from retinue.schemas.envelope import Envelope, Error, Priority, Spend
from retinue.schemas.hold import Answer, Hold
from retinue.schemas.memory import Draft
from retinue.schemas.payloads.calls import ToolReply
from retinue.schemas.payloads.child_protocol import ChildContext, ChildResult, RunMode, ToolUse
from retinue.schemas.payloads.coordination import Amount
from retinue.schemas.payloads.fork import BatchBudget, Reuse
from retinue.schemas.payloads.history import History
from retinue.schemas.payloads.journal import WriteSummary
from retinue.schemas.signal import Pending, Wait
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.contract import Anchor
from retinue.schemas.team_file.definition import SharedDefinition
from retinue.schemas.team_file.steps import HoldSettings
from retinue.schemas.team_file.team import Team
from retinue.schemas.team_file.verdict import Repair
from retinue.schemas.undo import WriteReport
from retinue.schemas.values.value import NONE, Value
from retinue.workflows.policy.budget import BudgetAccount
from retinue.workflows.runtime.chain import Chain
from retinue.workflows.state.conversation import ConversationState
from retinue.workflows.state.frames import Call, Track, new_track
from retinue.workflows.state.journal import Journal, PendingCall

_WARNINGS = _REPAIRS = 20
_LISTED_WRITES = 100


class Part(Mutable):
    owner: ClassVar[str]


class OriginPart(Part):
    """What the task is, and for whom it runs."""

    owner = "task"

    revision: int = 1
    """The engine revision, pinned when the task began. Release 0.1.0 stored none, hence the default."""
    definition: SharedDefinition
    version: str
    priority: Priority
    created_at: datetime
    started_at: datetime
    """When a worker first ran the task."""
    header: Header | None = None
    batch: BatchBudget | None = None
    parent: ChildContext | None = stored_as("terms", None)
    """In a child, what the parent has passed down."""
    mode: RunMode = stored_as("manner", RunMode())
    reuse: dict[str, Reuse] = Field(default_factory=dict)
    """In a fork, the results of the steps that are not run again, by path."""
    was_reset: bool = False
    private: dict[str, Any] = omitted({})
    streams: bool = omitted(False)
    """The caller has asked for the answer as it is written. In a conversation, each message says that."""

    def take_reuse(self, path: str) -> Reuse | None:
        return self.reuse.pop(path, None)

    def note_reused_approval(self, hold_id: str) -> None:
        self.mode = self.mode.model_copy(update={"acted": [*self.mode.acted, hold_id]})


class QueuePlace(Mutable):
    """A task's place in the queue for one value of `exclusive`."""

    key: str
    value: str
    behind: str = ""
    is_first: bool = False


class ProgressPart(Part):
    """How far the task has come."""

    owner = "task"

    names: dict[str, Value] = Field(default_factory=dict)
    """The values that expressions read. Steps add their results through `Scope.names`."""
    track: Track
    """The position in the flow, later in the fallback, and last in `finally`."""
    place: QueuePlace | None = None
    conversation: ConversationState | None = stored_as("talk", None)
    deadline_is_near: bool = False
    recalled: bool = False
    """True in a child whose parent no longer needs its result."""
    failure: Error | None = None
    flow_has_ended: bool = False
    has_undone: bool = omitted(False)
    was_halted: bool = omitted(False)
    """A run that was cancelled, or passed the deadline, has continued as new while it undid its writes."""
    outcome: Envelope | None = None
    """Set when only the undo and `finally` are left. Its data is in `result`."""
    result: Value = NONE


class RecordPart(Part):
    """What the task has told the ledger, its caller and its people."""

    owner = "runtime"

    chain: Chain
    warnings: list[str] = Field(default_factory=list)
    repairs: list[Repair] = Field(default_factory=list)
    loops_told: list[str] = Field(default_factory=list)

    def list_repair(self, repair: Repair) -> None:
        self.repairs = [*self.repairs, repair][:_REPAIRS]

    def list_warning(self, message: str) -> None:
        if message not in self.warnings and len(self.warnings) < _WARNINGS:
            self.warnings.append(message)

    def forget_warnings(self, told: list[str]) -> None:
        self.warnings = [message for message in self.warnings if message not in told]

    def note_loop_told(self, message: str) -> None:
        self.loops_told.append(message)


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

    def unused(self, account: BudgetAccount) -> Amount:
        return self.granted - self.returned - Amount.of(account.spent, *account.reserved)

    def give_back(self, account: BudgetAccount) -> None:
        self.returned += self.unused(account).at_least_zero()
        self.settled_tokens = account.spent.tokens

    def is_settled(self, account: BudgetAccount) -> bool:
        return self.unused(account).tokens <= 0 and self.settled_tokens == account.spent.tokens


class BudgetPart(Part):
    owner = "budget"

    account: BudgetAccount = stored_as("purse")
    agent_accounts: dict[str, BudgetAccount] = stored_as("agent_purses")
    lease: TeamLease = Field(default_factory=TeamLease)
    loan: Loan = Field(default_factory=Loan)

    def allow_further(self, tokens: int) -> None:
        """Set the task's limit to `tokens` beyond what it has spent."""
        limit = self.account.spent.tokens + tokens
        self.account.budget = self.account.budget.model_copy(update={"tokens": limit})

    def change_budgets(self, old: Team, new: Team) -> None:
        """Move to another team's limits. What has been spent still counts, and so do top-ups."""
        self.account.budget = _moved(self.account.budget, old.budget, new.budget)
        declared = {agent.name: agent.budget for _, agent in old.roles()}
        for _, agent in new.roles():
            fresh = BudgetAccount(owner=f"`{agent.name}`", budget=Budget())
            account = self.agent_accounts.setdefault(agent.name, fresh)
            account.budget = _moved(account.budget, declared.get(agent.name, Budget()), agent.budget)
        if not self.lease.held:
            # A daily budget that is added is not charged for earlier rounds.
            self.lease.booked = Amount.of(self.account.spent)


def _moved(limit: Budget, old: Budget, new: Budget) -> Budget:
    top_ups = Amount(
        tokens=limit.tokens - old.tokens if limit.tokens and old.tokens else 0,
        usd=limit.usd - old.usd if limit.usd and old.usd else 0,
    )
    return top_ups.added_to(new)


class HoldState(Mutable):
    """A hold, from when its step opens it until that step has read the answer."""

    hold: Hold
    settings: HoldSettings
    subject: str
    """What it is about: a budget's owner, an attempt in doubt, a question's key, or the chain after a reset."""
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
        return self.hold.model_copy(update={"arguments": None, "data_schema": None, "correctable": None})


class HoldsPart(Part):
    owner = "holds"

    holds: dict[str, HoldState] = Field(default_factory=dict)
    """By the path of the step that waits."""
    holds_opened: int = 0
    closed_holds: dict[str, Answer] = Field(default_factory=dict)
    rejection: Answer | None = None
    """The answer that is ending the task, or the round of its conversation."""

    def forget_rejection(self) -> None:
        self.rejection = None


class CallsPart(Part):
    owner = "calls"

    journal: Journal = Field(default_factory=Journal)
    writes: list[WriteSummary] = Field(default_factory=list)
    """Under engine revision 1, the writes of a task that has a fallback or a parent."""
    tool_use: list[ToolUse] = Field(default_factory=list)
    asking: dict[str, PendingCall] = Field(default_factory=dict)
    """The model calls in flight, by path."""
    recorded_texts: dict[str, bool] = Field(default_factory=dict)
    """The names of the parts of prompts that the ledger has, the least recently used first."""
    harmful_tools: list[str] = omitted([])
    """The tools that have lost their worker twice and then failed in a process of their own."""
    reset_confirmed_in: str = omitted("")
    """The chain in which a person has said that the run before a reset undid nothing."""

    def note_use(self, *uses: ToolUse) -> None:
        self.tool_use = sorted({*self.tool_use, *uses})


class Undoing(Mutable):
    """The progress of one write's undo."""

    number: int = 0
    call: Call = Field(default_factory=Call)
    key: str = ""
    """While it is in doubt whether the write has acted, its idempotency key."""
    result: Value | None = None
    """For a write that was in doubt, its result once it is known to have acted."""


class UndoPart(Part):
    owner = "undo"

    undoing: dict[str, Undoing] = omitted({})
    """By the write's identity."""
    undos_begun: int = omitted(0)
    undone: list[WriteReport] = omitted([])
    standing: list[WriteReport] = omitted([])
    more_standing: int = omitted(0)
    """How many stand beyond those that are listed."""

    @property
    def can_list_standing(self) -> bool:
        return len(self.standing) < _LISTED_WRITES

    def list_write(self, report: WriteReport) -> None:
        if report.outcome == "undone":
            self.undone = [*self.undone, report][:_LISTED_WRITES]
        elif self.can_list_standing:
            self.standing.append(report)
        else:
            self.more_standing += 1

    def list_writes_of(self, child: ChildResult) -> None:
        for report in [*child.envelope.meta.undone, *child.envelope.meta.standing]:
            self.list_write(report)
        self.more_standing += child.more_standing

    def forget_listed_writes(self) -> None:
        self.undone, self.standing, self.more_standing = [], [], 0


class WaitsPart(Part):
    owner = "waits"

    waits: dict[str, Wait] = omitted({})
    """By the path of the step that waits."""
    waits_begun: int = omitted(0)
    signals: list[Pending] = omitted([])
    signals_seen: dict[str, str] = omitted({})
    """For each signal's identity, a digest of its data."""
    signals_taken: list[str] = omitted([])
    """In a child, the identities of the parent's signals that a step has used."""


class AnchorBook(Mutable):
    counts: dict[str, int] = Field(default_factory=dict)
    recent: list[Anchor] = Field(default_factory=list)
    pending: list[Draft] = Field(default_factory=list)
    """The anchors that are not yet stored in case memory."""


class MemoryPart(Part):
    owner = "memory"

    as_of: dict[str, int] = Field(default_factory=dict)
    """The last commit of each knowledge base that the task may see."""
    anchors: AnchorBook = Field(default_factory=AnchorBook)

    def unpin_knowledge(self) -> None:
        self.as_of = {}


class ServerLimits(Mutable):
    """What a model's server has said of its limits, in refusing a request."""

    context_tokens: int | None = None
    max_tokens: int | None = None


class ContextPart(Part):
    owner = "context"

    history: History | None = None
    """The agents' histories. Set only in a conversation and in its sub-teams."""
    server_limits: dict[str, ServerLimits] = Field(default_factory=dict)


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
    works: list[str] = omitted([])
    """The names of the pieces of work that the step was part of. A repair is part of them too."""
    tracks: dict[str, Track]
    """The progress of each reviewer that has not finished."""
    objections: list[str] = Field(default_factory=list)
    repair: Track


class FunctionsPart(Part):
    owner = "functions"

    nudged_sessions: list[str] = omitted([])
    """The sessions whose functions have news for their steps."""


class AgentsPart(Part):
    owner = "agent"

    role_states: dict[str, str] = Field(default_factory=dict)
    dispatches: int = 0
    have_answered: list[str] = Field(default_factory=list)
    samples: dict[str, ReviewSample] = Field(default_factory=dict)

    def forget_answers(self) -> None:
        self.have_answered = []

    def forget_role_state(self, agent: str) -> None:
        del self.role_states[agent]

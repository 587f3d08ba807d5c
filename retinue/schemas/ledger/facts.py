"""The facts of each kind of event.

These types only describe mappings. Nothing converts or fills in a fact, since the chain hashes each as it is.
"""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from retinue.schemas.base import Effect
from retinue.schemas.errors import ErrorCode
from retinue.schemas.ledger.event import EventKind
from retinue.schemas.team_file.triage import Cause, Remedy
from retinue.schemas.undo import UndoOutcome


class Ended(TypedDict):
    """How a task, a sub-team, a round or a step ended."""

    status: str
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    latency_ms: int
    error_code: NotRequired[ErrorCode]
    error: NotRequired[str]
    receiver: NotRequired[str]
    run_id: NotRequired[str]
    """Set by the sweeper, for a run that was terminated."""


class TaskStarted(TypedDict):
    team_version: str
    priority: str
    revision: NotRequired[int]
    conversation: NotRequired[bool]
    trial: NotRequired[str]
    batch: NotRequired[str]
    fork_of: NotRequired[str]
    undo_of: NotRequired[str]
    root: NotRequired[str]
    case: NotRequired[str]
    message_id: NotRequired[str]
    sender: NotRequired[str]


class TaskReset(TypedDict):
    from_chain_id: str
    from_seq: int


class RevisionChanged(TypedDict):
    revision: int


class DefinitionChanged(TypedDict):
    team_version: str
    from_version: str


class TeamStarted(TypedDict):
    team_version: str
    workflow_id: str
    sender: str


class TeamReturned(TypedDict):
    """Has the child's status and the head of its chain, or what it forfeited if it never reported."""

    workflow_id: str
    status: NotRequired[str]
    chain_id: NotRequired[str]
    seq: NotRequired[int]
    head: NotRequired[str]
    forfeited: NotRequired[dict[str, float]]


class RoundStarted(TypedDict):
    dispatch: str


class AnchorAdded(TypedDict):
    id: str


class ActionChosen(TypedDict):
    name: str
    state: str


class Waiting(TypedDict):
    why: str
    behind: NotRequired[str]
    wait_id: NotRequired[str]
    """Set if a step waits for a signal, or sleeps."""
    awaits: NotRequired[Literal["release", "worker"]]


class WaitEnded(TypedDict):
    wait_id: str
    ending: str
    """`signal`, `time` or `stopped`."""


class Signalled(TypedDict):
    name: str
    id: str
    key: str


class StepStarted(TypedDict):
    kind: str
    sender: NotRequired[str]
    dispatch: NotRequired[str]


class StepSkipped(TypedDict):
    kind: str
    when: str


class StepEnded(Ended):
    kind: str
    subject: str
    stored: NotRequired[list[str]]
    """The names of the step's results that are stored values."""
    reused: NotRequired[str]
    internal: NotRequired[bool]
    """The engine made the step up for a judge, a supervisor, a gate, a fallback or an aside."""


class Decided(TypedDict):
    key: str
    condition: str
    holds: bool


class ModelCalled(TypedDict):
    """The counts are those of the provider, or the reservation if `estimated`."""

    attempt: int
    model: str
    provider: str
    request_id: str
    estimated: bool
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    cached_tokens: NotRequired[int]
    cache_write_tokens: NotRequired[int]
    reasoning_tokens: NotRequired[int]
    outcome: NotRequired[str]
    finish: NotRequired[str]
    error: NotRequired[str]
    latency_ms: NotRequired[int]
    purpose: NotRequired[Literal["summary"]]
    secrets_sent: NotRequired[bool]
    """The request had the real value of something that the ledger masks."""


class CompactionFacts(TypedDict, total=False):
    window: int
    tokens_before: int
    tokens_after: int
    results_shortened: int
    messages_summarised: int
    images_hidden: int


class AnswerRefused(TypedDict):
    attempt: int


class VerdictGiven(TypedDict):
    kind: Literal["validator", "review"]
    judge: str
    passed: bool
    attempt: NotRequired[int]
    risk: NotRequired[str]


class ReviewDrawn(TypedDict):
    risk: str
    rate: float
    sampled: bool


class ToolCalled(TypedDict):
    """One attempt at a tool call as it starts or ends, or a call that was reused or skipped."""

    tool: str
    arguments: Any
    effect: NotRequired[Effect]
    sensitive: NotRequired[bool]
    attempt: NotRequired[int]
    idempotency_key: NotRequired[str]
    hold_id: NotRequired[str]
    shelf: NotRequired[dict[str, Any]]
    outcome: NotRequired[Literal["ok", "error", "denied", "in_doubt"]]
    error: NotRequired[str]
    latency_ms: NotRequired[int]
    result_bytes: NotRequired[int]
    saw: NotRequired[list[dict[str, Any]]]
    late: NotRequired[bool]
    undo: NotRequired[str]
    """The tool that would undo this call."""
    undoes: NotRequired[str]
    """The path of the write that this call undoes."""
    asked: NotRequired[Any]
    """The arguments as they were before an approver corrected them."""


class Undone(TypedDict):
    """What became of one write of work that failed."""

    tool: str
    write_path: str
    arguments: Any
    idempotency_key: str
    undo: str
    outcome: UndoOutcome
    reason: str


class CacheHit(TypedDict):
    cache: Literal["model", "tool"]
    match: Literal["exact", "meaning"]
    source_trace_id: str
    similarity: NotRequired[float]
    saved_tokens: NotRequired[int]
    saved_usd: NotRequired[float | None]


class HoldShown(TypedDict):
    """A hold has opened, or has moved on to the next approvers."""

    hold_id: str
    approvers: list[str]
    kind: NotRequired[str]


class HoldClosed(TypedDict):
    hold_id: str
    kind: str
    decision: str
    by: str
    note: NotRequired[str]
    tokens: NotRequired[int]
    usd: NotRequired[float]


class Attributed(TypedDict):
    cause: Cause
    action: Remedy
    by: str


class BreakerTripped(TypedDict):
    state: str
    reason: str


class Warned(TypedDict):
    message: str


class Sealing(TypedDict):
    last: bool
    """True on the event that ends its chain."""


class Ordered(Sealing):
    action: Literal["freeze", "release"]
    agent: str
    tool: NotRequired[str]
    tenant: str | None
    by: str
    note: str


class ToppedUp(Sealing):
    """A top-up has raised daily or monthly budgets."""

    hold_id: str
    accounts: list[str]
    tokens: int
    usd: float


class RecoveryFacts(Sealing):
    """What a coordinator that started afresh has recovered."""

    source: Literal["temporal", "ledger"]
    spent: dict[str, dict[str, float]]
    """The `tokens` and `usd` of the `daily` and the `monthly` budget, over all tenants."""
    leases: int
    top_ups: int
    freezes: int


class Notified(Sealing):
    notice_id: str
    topic: str
    hold_id: str
    service: str
    attempt: int
    outcome: Literal["sent", "retrying", "failed", "withheld"]
    error: str | None


class Delivered(TypedDict):
    """A message's header, and its outcome for one team."""

    id: str
    topic: str
    sender: str
    receiver: str
    kind: str
    context: list[str]
    deadline: str | None
    trace_id: str
    trail: list[str]
    attempt: int
    outcome: str
    receiver_trace_id: str
    detail: str
    last: NotRequired[bool]


class FeedbackGiven(Sealing):
    score: float
    by: str
    round: NotRequired[int]


class Expired(Sealing):
    before: str
    by: str
    bodies: int


class ChainEnded(Sealing):
    run_id: str


Facts = (
    ActionChosen
    | AnchorAdded
    | AnswerRefused
    | Attributed
    | BreakerTripped
    | CacheHit
    | ChainEnded
    | CompactionFacts
    | Decided
    | DefinitionChanged
    | Delivered
    | Ended
    | Expired
    | FeedbackGiven
    | HoldClosed
    | HoldShown
    | VerdictGiven
    | ModelCalled
    | Notified
    | Ordered
    | RecoveryFacts
    | ReviewDrawn
    | RevisionChanged
    | RoundStarted
    | StepEnded
    | StepSkipped
    | StepStarted
    | TaskReset
    | TaskStarted
    | TeamReturned
    | TeamStarted
    | ToolCalled
    | ToppedUp
    | Signalled
    | Undone
    | WaitEnded
    | Waiting
    | Warned
)

FACTS_OF: dict[EventKind, type[Facts]] = {
    "task_started": TaskStarted,
    "task_reset": TaskReset,
    "revision_changed": RevisionChanged,
    "definition_changed": DefinitionChanged,
    "task_ended": Ended,
    "team_started": TeamStarted,
    "team_ended": Ended,
    "team_returned": TeamReturned,
    "round_started": RoundStarted,
    "round_ended": Ended,
    "anchor": AnchorAdded,
    "action": ActionChosen,
    "waiting": Waiting,
    "wait_ended": WaitEnded,
    "signal": Signalled,
    "step_started": StepStarted,
    "step_skipped": StepSkipped,
    "step_ended": StepEnded,
    "decision": Decided,
    "model_call": ModelCalled,
    "compaction": CompactionFacts,
    "answer_refused": AnswerRefused,
    "verdict": VerdictGiven,
    "review_draw": ReviewDrawn,
    "tool_started": ToolCalled,
    "tool_call": ToolCalled,
    "tool_reused": ToolCalled,
    "tool_skipped": ToolCalled,
    "undo": Undone,
    "cache_hit": CacheHit,
    "hold_opened": HoldShown,
    "hold_escalated": HoldShown,
    "hold_closed": HoldClosed,
    "attribution": Attributed,
    "breaker_tripped": BreakerTripped,
    "order": Ordered,
    "top_up": ToppedUp,
    "recovery": RecoveryFacts,
    "notice": Notified,
    "delivery": Delivered,
    "warning": Warned,
    "feedback": FeedbackGiven,
    "expiry": Expired,
    "chain_ended": ChainEnded,
}
"""mypy holds each recorded mapping to one of these types, and the tests hold each event to that of its kind."""

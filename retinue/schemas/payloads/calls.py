"""What the workflow asks of each activity, and what comes back."""

from datetime import datetime
from typing import Any, ClassVar, Literal

from pydantic import Field

from retinue.schemas.base import Effect, Frozen, omitted
from retinue.schemas.bus import Message
from retinue.schemas.envelope import Envelope, Error
from retinue.schemas.hold import Answer
from retinue.schemas.ledger.event import Event
from retinue.schemas.memory import Access, Seen
from retinue.schemas.notice import Channel, Notice
from retinue.schemas.payloads.breaker import Breaker
from retinue.schemas.payloads.coordination import CoordinatorRequest
from retinue.schemas.payloads.transcript import Compaction, Part, RequestedCall, View
from retinue.schemas.team_file.definition import Embedding, Model
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import NONE, Value


class Request(Frozen):
    """The one argument of an activity."""

    activity: ClassVar[str]


class Pin(Request):
    """Asks the worker for its definition, and has it check the task's input, which may be large."""

    activity = "pin"

    input: Any
    model: str | None = None
    is_conversation: bool = False
    """The input is not checked against the team's schema. An undo, which has no input, sets this too."""
    asks_for_a_permit: bool = omitted(False)
    checks_id: bool = omitted(False)


class EarlierTask(Frozen):
    """What the ledger has of a task whose id is given again."""

    task_id: str
    team: str
    tenant: str
    started_at: str
    has_this_input: bool | None
    """None if its input is masked or erased."""
    envelope: Envelope | None
    """None if the ledger has no end of it."""
    is_partial: bool


class Pinned(Frozen):
    definition: str
    """The definition as JSON."""
    version: str
    run_id: str
    secret: str
    """A random value, from which the salts of the task's events derive."""
    input_error: Error | None
    has_permit: bool = True
    """Whether the task may use the switches of `retinue stress`. Release 0.1.0 let every task."""
    revision: int = 1
    """The worker's engine revision. Release 0.1.0 sent none, hence the default."""
    earlier: EarlierTask | None = omitted(None)
    id_is_unchecked: bool = omitted(False)
    """The ledger did not answer in time."""


class Refresh(Request):
    """Asks the worker whether it serves another definition than a conversation has."""

    activity = "refresh"

    version: str
    model: str | None


class Refreshed(Frozen):
    version: str
    definition: str | None = None
    """The definition as JSON, if it is another."""
    refusal: str | None = None


class Identify(Request):
    """Asks which run this is. The answer is recorded, so a replay after a reset still gives the first."""

    activity = "identify"


class Deliver(Request):
    activity = "deliver"

    events: list[Event]


class AskCoordinator(Request):
    """Takes a request to the team's coordinator."""

    activity = "consult"

    matter: CoordinatorRequest


class FindEnded(Request):
    activity = "find_ended"

    workflow_ids: list[str]


class FindFreeze(Request):
    """Asks whether a tool is frozen."""

    activity = "find_freeze"

    tool: str
    tenant: str


class ReadPreviousRun(Request):
    """Asks a coordinator that has ended for its state."""

    activity = "read_previous_run"

    run_id: str


class ReadLedger(Request):
    """Asks what the ledger has of the team's coordinators before this one."""

    activity = "read_ledger"

    before: datetime


class Forward(Request):
    """Takes an answer to the sub-team whose hold it is for."""

    activity = "forward"

    answer: Answer
    update_id: str


class CancelSelf(Request):
    """Temporal shows a workflow as cancelled only if someone asked for that, and none may ask for itself."""

    activity = "cancel_self"


class Address(Request):
    """Asks who is to get a message, by the routes as they are now."""

    activity = "address"

    message: Message


class SignalRunning(Request):
    """Shows a message to the running tasks of a team that has `cancel_on`."""

    activity = "signal_running"

    team: str
    message: Message


class YieldWorkflowTask(Request):
    """Does nothing. Waiting for it ends a workflow task sooner than the shortest timer would."""

    activity = "breathe"


class Attempt(Request):
    timeout: float
    events: list[Event] = Field(default_factory=list)
    """The task's newest events, which the worker delivers to the ledger during the call."""
    awaited: list[str] = Field(default_factory=list)
    """Earlier batches of events that are not confirmed yet, each named by the hash of its last event."""


class Question(Frozen):
    """What a tool's server asks a person, before it goes on with a call."""

    key: str
    text: str
    answer_schema: JsonSchema
    resume: str = ""
    """What the server needs in order to go on where it asked, if it can."""


class Answered(Frozen):
    answers: dict[str, Any] = Field(default_factory=dict)
    """By the key of each question."""
    resume: str = ""


class Fault(Frozen):
    """Why an attempt gave no result."""

    kind: Literal[
        "permanent",
        "transient",
        "timeout",
        "too_large",
        "unusable",
        "lost",
        "cancelled",
        "unserved",
        "changed",
    ]
    """`unserved`: the worker lacks the pinned tool. `changed`: its tool would not run as it was approved."""
    message: str
    may_have_acted: bool
    """The request may have been billed, or the tool may have had its effect."""
    retry_after: float | None = None
    rate_limited: bool = False
    """The provider is at a rate limit, or overloaded."""
    refused: Literal["length", "tokens", "content"] | None = omitted(None)
    """Why the server will not take this request: the prompt's length, some other count of tokens, or neither."""
    context_tokens: int | None = omitted(None)
    """The model's window, if the server has stated it."""
    question: Question | None = omitted(None)
    http_status: int | None = omitted(None)
    """For a request that a function has written, what the server answered."""

    @property
    def may_be_running(self) -> bool:
        return self.kind in ("timeout", "lost", "cancelled")

    @property
    def completed(self) -> bool:
        """The call ran to its end. Only its result cannot be kept."""
        return self.kind in ("too_large", "unusable")


class Reply(Frozen):
    fault: Fault | None = None
    latency_ms: int = 0
    delivered: list[int] = Field(default_factory=list)
    """The batches that are in the ledger, by position: the `awaited` ones, and then the request's own."""


class Round(Frozen):
    """A reply from the model, and what it was told in return."""

    message: dict[str, Any]
    """The reply in Pydantic AI's format. It goes back unchanged, reasoning included."""
    calls: list[RequestedCall] = Field(default_factory=list)
    results: list[str] = Field(default_factory=list)
    """For each call that has been made, the id of its result. Under revision 1, the result itself."""
    refusal: str | None = None


class Streaming(Frozen):
    """Where a reply's text is to go while the model writes it."""

    stream: str
    asked_at: int = 0


class ModelCall(Attempt):
    """A request to a model, without its prompt."""

    activity = "call_model"

    agent: str
    model: Model
    is_signed: bool = False
    """Whatever looks like a signature is struck from all but the engine's instructions."""
    ran: list[str] = Field(default_factory=list)
    still_required: list[str] = Field(default_factory=list)
    output_schema: JsonSchema | None = None
    tenant: str
    caller: str
    """Identifies the step to the agent's breaker."""
    request_id: str = ""
    is_fallback: bool = False
    troubled: bool = False
    """The step has reported a failure, so a worker's copy of the breaker may be too old."""
    stream_timeout: float = omitted(60)
    streaming: Streaming | None = omitted(None)


class Messages(Frozen):
    """A transcript, as an activity gets it."""

    earlier: list[Part]
    own: list[Part]
    view: View


class ModelRequest(ModelCall):
    head: Value
    """A `Head`."""
    messages: Messages
    images: int = omitted(0)
    """How many of the newest images are shown."""
    has_vision: bool = omitted(False)
    will_continue: bool = omitted(False)
    """A later request will probably begin with this one, so caching the messages is worth its price."""
    store: list[Literal["head", "earlier", "own"]] = omitted([])
    """What the worker is to store during the call, so that later requests need only refer to it."""
    compaction: Compaction | None = omitted(None)
    """Set if the request is for the summary that this plan needs."""


class Usage(Frozen):
    """Input includes the cache, and output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float | None = omitted(None)
    """What the provider says that it has billed."""


class ModelReply(Reply):
    message: dict[str, Any] = Field(default_factory=dict)
    text: str = ""
    calls: list[RequestedCall] = Field(default_factory=list)
    finish: Literal["complete", "cut_off", "declined"] = "complete"
    usage: Usage | None = None
    warning: str | None = None
    suspect: bool = False
    """The agent's breaker has counted failures, so it has to hear of a success."""
    barred_by: Breaker | None = None
    busy: bool = False
    """The provider's caps left no room. With this or `barred_by`, no request was sent."""
    stored: dict[str, Value] = omitted({})
    """As much of the request's `store` as ClickHouse took in time."""
    response: Value | None = omitted(None)
    """For a request that a function has written, the body of the response as text."""


class Pinning(Frozen):
    """The tool as the task has pinned it. Engine revision 1 does not send this."""

    effect: Effect
    parameters: JsonSchema


class RunId(Frozen):
    workflow_id: str
    run_id: str


class ToolRequest(Attempt):
    activity = "call_tool"

    tool: str
    effect: Effect
    arguments: Value
    trace_id: str
    tenant: str
    idempotency_key: str
    attempt_id: str = ""
    run_id: str = ""
    """The run that asked. A reset hands unfinished activities to a new run, which must not redo a write."""
    cache: float | None = None
    """How old a result may be. With 0 it is only kept for others."""
    access: Access | None = None
    embedding: Embedding | None = None
    pinning: Pinning | None = omitted(None)
    approved: Value | None = omitted(None)
    """The normalized arguments that a person has approved."""
    is_covered: bool = omitted(False)
    """An `approval` step has let the call go ahead, with the tool as it is pinned."""
    is_suspect: bool = omitted(False)
    """The call keeps losing its worker, so it is to run in a process of its own."""
    spares_the_worker: bool = omitted(False)
    """The call has lost so many workers that it is not to run in the process of another."""
    is_for_an_agent: bool = omitted(False)
    answered: Answered | None = omitted(None)
    private: dict[str, Any] = omitted({})
    ancestors: list[RunId] = omitted([])
    """For a sub-team's write, the runs above it. A reset ends one of them, and leaves the sub-team running."""


class ToolReply(Reply):
    result: Value = NONE
    excerpt: str = ""
    """The start of a stored result."""
    saw: list[Seen] = Field(default_factory=list)
    cached_from: str | None = None
    """The task whose call gave this result."""
    barred_by: Breaker | None = omitted(None)
    """The freeze that kept the tool from running. The fault says the same in words."""
    is_abandoned: bool = omitted(False)
    """The run that asked for the write, or one above it, has been reset or terminated."""

    @property
    def has_acted(self) -> bool:
        """The tool has run to its end, even if its result could not be used."""
        return self.fault is None or self.fault.completed


class LateOutcome(Frozen):
    """The argument of the signal `late_outcome`, and of the query `errands`."""

    attempt_id: str
    reply: ToolReply
    ended_at: datetime | None = None


class Errand(Frozen):
    """A workflow that a worker is to start for a task, which may have ended."""

    workflow_type: str
    id: str
    argument: Any


def late_delivery_id(chain_id: str) -> str:
    """Names the `Delivery` of an outcome that came after its task had ended."""
    return f"retinue-late-{chain_id}"


class Notify(Request):
    activity = "notify"

    channel: Channel
    notice: Notice


class Sent(Frozen):
    service: str
    fault: Fault | None = None
    busy: bool = False
    """Nothing was sent, and the notice has to wait: for the service's rate limit, unless `fault` says otherwise."""
    withheld: bool = omitted(False)
    """The channel's reader is limited to other tenants."""

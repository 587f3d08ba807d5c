"""What passes between a code step in the workflow and its function on a worker."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from retinue.schemas.base import Frozen, omitted
from retinue.schemas.envelope import Error
from retinue.schemas.payloads.calls import ModelCall, Request
from retinue.schemas.payloads.transcript import Part, ToolOffer
from retinue.schemas.values.value import NONE, Value

SESSION_SECONDS = 600
"""How long a worker keeps a function that waits for a call. After that, the function runs again from the top."""

Operation = Literal["chat/completions", "responses", "messages"]


class AskAgent(Frozen):
    kind: Literal["agent"] = "agent"
    agent: str
    input: Value


class CallTool(Frozen):
    kind: Literal["tool"] = "tool"
    tool: str
    arguments: Value
    is_chosen: bool
    """A model has chosen the call, so it is told of a rejection and goes on, as an agent would."""


class Body(Frozen):
    """A request to a model, as a list: its settings, and then each message.

    An agent's requests repeat each other's messages. So a body may begin with the first `kept` parts of an
    earlier one, which is stored.
    """

    base: Value | None = omitted(None)
    kept: int = omitted(0)
    parts: list[Any]


class LoggedPrompt(Frozen):
    """The same request for the ledger. It begins with `kept` messages of the call whose key is `extends`."""

    extends: str = omitted("")
    kept: int = omitted(0)
    messages: list[tuple[str, str]]
    """Each is a role and a text."""


class AskModel(Frozen):
    kind: Literal["model"] = "model"
    operation: Operation
    body: Body
    prompt: LoggedPrompt
    most_input_tokens: int
    named_model: str
    max_tokens: int | None


class AskPerson(Frozen):
    kind: Literal["approval"] = "approval"
    question: str
    timeout: float | None = None


class AwaitSignal(Frozen):
    """With no signal, it is a sleep."""

    kind: Literal["wait"] = "wait"
    signal: str = ""
    key: str | None = None
    seconds: float | None = None
    until: datetime | None = None


class ReadClock(Frozen):
    kind: Literal["clock"] = "clock"


ContextCall = Annotated[
    AskAgent | CallTool | AskModel | AskPerson | AwaitSignal | ReadClock, Field(discriminator="kind")
]
"""One use of `context`. Its key is a digest of its content, and of how often the function has made it before."""


class Outcome(Frozen):
    """How a call ended. The same outcome answers that call whenever the function runs again."""

    key: str
    result: Value = NONE
    error: Error | None = omitted(None)
    http_status: int | None = omitted(None)
    """With the `error` of a model, what its server answered."""
    tokens: int | None = omitted(None)
    """What a model's server counted, in the request and the reply together."""
    correction: str = omitted("")
    """What an approver has changed in a tool's arguments."""
    is_void: bool = omitted(False)
    """It takes back the earlier outcome with its key, since a person has had the call retried."""

    @property
    def carried_bytes(self) -> int:
        return self.result.carried_bytes + len(self.error.message if self.error else "") + 100


class Start(Frozen):
    """What a function needs in order to run from the top."""

    function: str
    input: Value
    trace_id: str
    tenant: str
    private: dict[str, Any]
    model: str | None
    tools: dict[str, ToolOffer]
    history: list[Part]
    stale: list[str]
    """The keys of the outcomes that an earlier rerun has passed by."""


class Advance(Request):
    """Gives a function the outcomes of its calls, and lets it run until it makes new ones or ends."""

    activity = "advance"

    session: str
    number: int
    """Counts a session's requests. After a reset, the session may be ahead of the workflow."""
    start: Start | None = omitted(None)
    pages: list[Value] = omitted([])
    """Stored lists of outcomes, which come before `outcomes`."""
    outcomes: list[Outcome] = omitted([])
    open: list[str] = omitted([])
    """The keys of the calls that are under way."""
    idle_timeout: float


class Advanced(Frozen):
    absence: Literal["session", "function"] | None = omitted(None)
    """What the worker lacks, so that nothing has run."""
    queue: str = omitted("")
    """The task queue that only the session's worker polls."""
    calls: dict[str, ContextCall] = omitted({})
    has_more: bool = omitted(False)
    cancelled: list[str] = omitted([])
    """The keys of the open calls that the function no longer waits for."""
    passed_by: list[str] = omitted([])
    """The keys of the earlier calls that this run has not made again, though it has gone on to others."""
    result: Value | None = omitted(None)
    error: Error | None = omitted(None)
    blamed: list[str] = omitted([])
    """With `error`, the keys of the failed calls that have led to it."""


class CloseSession(Request):
    activity = "close_session"

    session: str


class StoreOutcomes(Request):
    activity = "store_outcomes"

    outcomes: list[Outcome]


class RelayedCall(ModelCall):
    """A request that a function has written with a provider's SDK."""

    activity = "relay_model"

    operation: Operation
    body: Body


class ValidateAnswer(Request):
    """Asks why an agent's pydantic class refuses an answer. The reply is "" if it does not."""

    activity = "validate_answer"

    agent: str
    answer: Value

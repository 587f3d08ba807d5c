"""A task's request, its progress while it runs, and the envelope that it ends with."""

from functools import cached_property
from typing import Any, Generic, Literal, Self, cast

from pydantic import Field, ValidationError
from typing_extensions import TypeVar

from retinue.schemas.base import Frozen, Section, omitted
from retinue.schemas.bus import Header
from retinue.schemas.errors import ErrorCode, Failure, RetinueError
from retinue.schemas.hold import Answer, Hold
from retinue.schemas.ledger.facts import Ended
from retinue.schemas.limits import PRIVATE_BYTES, TASK_INPUT_BYTES, in_units
from retinue.schemas.payloads.fork import STRESS_TRIALS, BatchBudget, Fork, Trial
from retinue.schemas.payloads.journal import Leftovers
from retinue.schemas.secrets import Secrets
from retinue.schemas.signal import Wait
from retinue.schemas.team_file.verdict import Repair
from retinue.schemas.undo import WriteReport
from retinue.schemas.values.instances import as_instance, faults_in
from retinue.schemas.values.value import encode_given

Status = Literal["success", "rejected", "failed", "cancelled"]
TaskStatus = Literal["running", "waiting", Status]
Priority = Literal["normal", "urgent"]
URGENT_PRIORITY_KEY = 1
"""The highest priority that Temporal has."""

Output = TypeVar("Output", default=Any)
"""The type of a team's result."""

WORKFLOW_TYPE = "Task"

OUTCOME_MEMO = "outcome"
"""Temporal gives a cancelled workflow no result, so such a task leaves its envelope in this memo."""

NEW_ID_MEMO = "has_new_id"
"""The client has just made the task's id up, so the ledger need not be asked for it."""

REPEAT_MEMO = "repeat_of"
"""The workflow is no task, since an earlier one has had its id. The memo has that one's `task_id`."""


_OUTPUT_TYPE = "output_type"


class EarlierMessage(Section):
    """A message of a chat that the caller keeps. An `application`'s message is context, and no instruction."""

    role: Literal["user", "assistant", "application"]
    text: str


class TaskRequest(Section):
    """The argument of the `Task` workflow."""

    input: Any
    tenant: str = Field("default", min_length=1, max_length=200)
    priority: Priority = "normal"
    header: Header | None = omitted(None)
    """The header of the message that starts the task."""
    secrets: Secrets | None = omitted(None)
    """The secrets of the task that published that message."""
    model: str | None = omitted(None)
    """A model that replaces every agent's own."""
    conversation: bool | None = omitted(None)
    """The task takes messages through the update `say`, and `input` is not used."""
    private: dict[str, Any] = omitted({})
    """Values for the task's tools and functions, such as a credential. No model or ledger is given them."""
    stream: bool = omitted(False)
    """The text of its answer is passed on as the model writes it."""
    history: list[EarlierMessage] = omitted([])
    """The messages before `input`. The agents that are given the whole input are shown them."""
    trial: Trial | None = omitted(None)
    fork: Fork | None = omitted(None)
    batch: BatchBudget | None = omitted(None)
    undo: Leftovers | None = omitted(None)
    """The task runs no flow, and only undoes these writes of another."""

    @property
    def is_a_test(self) -> bool:
        """Whether the task could use a switch of `retinue stress`, for which it needs a permit."""
        return self.trial in STRESS_TRIALS or bool(self.trial and self.conversation)

    def within_limits(self) -> Self:
        earlier_bytes = sum(len(encode_given(message.model_dump())) for message in self.history)
        if (size_bytes := len(encode_given(self.input)) + earlier_bytes) > TASK_INPUT_BYTES:
            limit, what = (
                in_units(TASK_INPUT_BYTES),
                "the input with its history" if self.history else "the input",
            )
            raise Failure("too_large", f"{what} is {size_bytes:,} bytes, and the limit is {limit}")
        if (size_bytes := len(encode_given(self.private))) > PRIVATE_BYTES:
            limit = in_units(PRIVATE_BYTES)
            raise Failure("too_large", f"`private` is {size_bytes:,} bytes, and the limit is {limit}")
        return self


class Spend(Frozen):
    """Tokens and money. `cost_usd` covers the priced calls, and is None if every call was unpriced."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Spend") -> "Spend":
        costs = [spend.cost_usd for spend in (self, other) if spend.tokens]
        priced = [cost for cost in costs if cost is not None]
        return Spend(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost_usd=None if costs and not priced else round(sum(priced), 12),
        )

    def since(self, earlier: "Spend") -> "Spend":
        return Spend(
            input_tokens=self.input_tokens - earlier.input_tokens,
            output_tokens=self.output_tokens - earlier.output_tokens,
            cost_usd=self.cost_usd and round(self.cost_usd - (earlier.cost_usd or 0), 12),
        )


class Error(Frozen):
    code: ErrorCode
    """The kind of failure, for a program to act on."""
    message: str
    """What went wrong, for a person to read."""

    @classmethod
    def of(cls, failure: Failure) -> Self:
        return cls(code=failure.code, message=failure.message)


class Meta(Frozen):
    tokens: int = 0
    """The input and output tokens together."""
    input_tokens: int = 0
    """The tokens that were sent to models."""
    output_tokens: int = 0
    """The tokens that models wrote."""
    cost_usd: float | None = 0.0
    """The cost of the calls whose model has a known price. None if there were calls, and none had one."""
    latency_ms: int = 0
    """How long the work took, in milliseconds."""
    warnings: list[str] = omitted([])
    """Problems that did not stop the work."""
    rejection: Answer | None = omitted(None)
    """If a hold was rejected or timed out, the answer that closed it."""
    repairs: list[Repair] = omitted([])
    """The outcome of each piece of work that a review returned to its agent."""
    undone: list[WriteReport] = omitted([])
    """The writes that were undone."""
    standing: list[WriteReport] = omitted([])
    """The writes of failed work that were not undone."""
    stored: bool = omitted(False)
    """True if the result was too large to carry, so that `data` is only `{"stored": hash, "bytes": n}`."""

    @classmethod
    def of(cls, spend: Spend, elapsed_seconds: float, **others: Any) -> Self:
        latency_ms = round(elapsed_seconds * 1000)
        return cls(tokens=spend.tokens, latency_ms=latency_ms, **spend.model_dump(), **others)

    def as_facts(self, status: str) -> Ended:
        return Ended(
            status=status,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            cost_usd=self.cost_usd,
            latency_ms=self.latency_ms,
        )


class Envelope(Frozen, Generic[Output]):
    """The outcome of a step or a task."""

    trace_id: str
    """The task's id."""
    status: Status
    """How the work ended: `success`, `rejected`, `failed` or `cancelled`."""
    data: Any = None
    """The result, as JSON data. `output` has it as an instance of the team's class."""
    error: Error | None = None
    """Why the work failed, if it did."""
    meta: Meta = Field(default_factory=Meta)
    """The tokens, cost, time and warnings."""

    @cached_property
    def output(self) -> Output:
        """`data` as an instance of the team's class, if it has one. Raises unless the task has succeeded."""
        if self.status != "success":
            why = f" with {self.error.code}: {self.error.message}" if self.error else ""
            raise RetinueError(f"`{self.trace_id}` has no output, since it ended as {self.status}{why}")
        try:
            return cast(Output, as_instance(vars(self).get(_OUTPUT_TYPE, Any), self.data))
        except ValidationError as invalid:
            problem = f"the result of `{self.trace_id}` does not fit the team's class"
            raise RetinueError(f"{problem} ({faults_in(invalid)}); read `data` instead") from None

    def typed(self, output_type: Any) -> Self:
        """Set the type of `output`. It is kept as a cached property is, so it is not compared or dumped."""
        vars(self)[_OUTPUT_TYPE] = output_type
        return self

    @property
    def facts(self) -> Ended:
        """The fields that the ledger keeps after the event's payload has been erased."""
        facts = self.meta.as_facts(self.status)
        if self.error:
            facts["error_code"], facts["error"] = self.error.code, self.error.message
        return facts


class Progress(Frozen):
    """The answer to the `status` query."""

    state: TaskStatus = "running"
    steps: list[str] = Field(default_factory=list)
    spend: Meta = Field(default_factory=Meta)
    holds: list[Hold] = Field(default_factory=list)
    waits: list[Wait] = omitted([])
    busy: bool = False
    """A worker is doing something for the task, such as a call in a branch beside a hold."""

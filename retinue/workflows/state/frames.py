"""The saved progress of each kind of step. Frames nest in the same way as the flow's steps."""

from datetime import datetime
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from retinue.schemas.base import Mutable, omitted, stored_as
from retinue.schemas.envelope import Error, Spend
from retinue.schemas.hold import Answer
from retinue.schemas.memory import CachedAnswer
from retinue.schemas.payloads.calls import Answered, ModelReply, Round, ToolReply
from retinue.schemas.payloads.functions import ContextCall, Outcome
from retinue.schemas.payloads.history import Transcript
from retinue.schemas.payloads.journal import WriteSummary
from retinue.schemas.payloads.revision1 import ShortTranscript
from retinue.schemas.team_file.contract import Dispatch
from retinue.schemas.team_file.triage import Cause
from retinue.schemas.values.document import Attachment
from retinue.schemas.values.value import NONE, Value, digest
from retinue.workflows.policy.plans import Subtask
from retinue.workflows.policy.repetition import Repetition
from retinue.workflows.policy.retry import Attempts


class Track(Mutable):
    previous: Value
    index: int = 0
    frame: "Frame | None" = None
    approval: str = ""
    """The hold of the last approval in this list. The writes that follow are recorded under it."""


def new_track() -> Track:
    return Track(previous=NONE)


class Call(Mutable):
    """One tool call, over all its attempts."""

    kind: Literal["call"] = "call"
    attempts: Attempts = Field(default_factory=Attempts)
    is_repeat: bool = False
    """True if the same write has already been made for this work, so a person has to approve it."""
    may_have_acted: bool = omitted(False)
    """True if an earlier try at this work left the same call in doubt."""
    needs_approval: bool | None = omitted(None)
    """What the grant's condition gave, so that a continued run does not decide and record it again."""
    signature: str = ""
    """Under engine revision 1, set if the call is to be listed as a write."""
    hold_id: str = ""
    """The hold in which a person let the next attempt go ahead."""
    approved: Value | None = omitted(None)
    """The normalized arguments that the call's own approval shows."""
    correction: dict[str, Any] = omitted({})
    """The arguments that an approver has replaced."""
    attempted_in: str = omitted("")
    """The chain in which the last attempt was made."""
    cleared_in: str = ""
    """The chain in which a person found that the call has not acted. A later reset voids that."""
    result_event: str = ""
    """The name of the `tool_call` event that holds the call's result."""
    answered: Answered | None = omitted(None)
    """Set once the tool's server has asked a question."""


class EarlyRead(Mutable):
    """A read that runs beside the others of its round. Its outcome waits here until the agent is told."""

    signature: str
    arguments: Value
    call: Call = Field(default_factory=Call)
    reply: ToolReply | None = None
    error: str | None = None
    asks: bool = omitted(False)
    """Its server has a question, so the read is made again in its turn, where it can wait for a person."""


class PendingFailure(Mutable):
    """A failure of an agent, while what follows from it is being decided."""

    error: Error
    cause: Cause
    by: str = "rules"
    reason: str = ""
    question: str = ""
    plan: str = ""
    aside: Track = Field(default_factory=new_track)


Phase = Literal["ask", "tools", "judge", "recover"]


class Turn(Mutable):
    """The progress of one agent step."""

    kind: Literal["turn"] = "turn"
    phase: Phase = "ask"
    model_index: int = 0
    attempts: Attempts = Field(default_factory=Attempts)
    transcript: Transcript | ShortTranscript | None = Field(None, union_mode="left_to_right")
    """None until the agent is admitted."""
    answer: ModelReply | None = None
    """In the phase `judge`, the reply that is being judged."""
    round: Round | None = None
    """In the phase `tools`, the reply whose calls are being made."""
    call: Call | None = None
    reads: dict[int, EarlyRead] = omitted({})
    """By their position in `round`."""
    tool_rounds: int = 0
    repetition: Repetition = Field(default_factory=Repetition)
    ran: list[str] = Field(default_factory=list)
    record: dict[str, list[str]] = Field(default_factory=dict)
    """The answers to `human.ask` by signature, and under engine revision 1 the results of writes too."""
    occurrences: dict[str, int] = Field(default_factory=dict)
    """For each signature, how often the agent has been given that write's result since it last began again."""
    summarised_when_asked: dict[str, int] = omitted({})
    """For each signature, how many messages were summarised when the agent last asked for that write."""
    declined: dict[str, str] = Field(default_factory=dict)
    """What the agent was told of each call that was not approved, by signature. Nobody is asked twice."""
    judgement: Track = Field(default_factory=new_track)
    """The progress of the validator that is judging `answer`."""
    writes: list[WriteSummary] = Field(default_factory=list)
    """Under engine revision 1, the writes of a step that has a `review`."""
    failure: PendingFailure | None = stored_as("setback", None)
    """In the phase `recover`, the failure that is being dealt with."""
    second_chance: bool = False
    """True once `triage` has renewed the turn's attempts, which it may do only once."""
    troubled: bool = False
    barred_since: datetime | None = None
    spend: Spend = Field(default_factory=Spend)
    has_recalled: bool = False
    is_admitted: bool = False
    action: str = ""
    from_state: str = ""
    anchors: str = ""
    shown: list[str] = Field(default_factory=list)
    """The ids of the anchors that the agent may cite."""
    images: list[str] = Field(default_factory=list)
    """The hashes of the images and documents that the agent has been given."""
    documents: list[Attachment] = omitted([])
    """The documents of its input, until the transcript has them."""
    recalled: CachedAnswer | None = None
    """The cache entry, while `answer` comes from the cache."""
    has_history: bool = False
    """True if the turn is part of a conversation, and joins the agent's history."""
    saw_message: bool = False
    follows_others: bool = False
    """True if the message before the turn's input is a note about other agents' turns."""
    earlier_images: list[str] = Field(default_factory=list)
    earlier_anchors: list[str] = Field(default_factory=list)
    """The anchors shown in earlier rounds. `earlier_images` is the same for images."""

    @model_validator(mode="before")
    @classmethod
    def _infer_phase(cls, stored: Any) -> Any:
        """Release 0.1.0 stored no phase."""
        if not isinstance(stored, dict) or "phase" in stored:
            return stored
        signs = {"round": "tools", "setback": "recover", "answer": "judge"}
        return stored | {"phase": next((signs[key] for key in signs if stored.get(key)), "ask")}

    @property
    def was_told_more(self) -> bool:
        """Whether a person or the engine has told the agent anything beyond its input."""
        return bool(self.transcript and self.transcript.from_people)

    def begin_round(self, calls: Round) -> None:
        self.phase, self.round = "tools", calls

    def end_round(self) -> None:
        self.phase, self.round = "ask", None

    def submit(self, answer: ModelReply) -> None:
        self.phase, self.answer = "judge", answer

    def fail(self, failure: PendingFailure) -> None:
        self.phase, self.failure = "recover", failure

    def begin_again(self) -> None:
        """Start a new try at the answer. A write that is asked for again then gets its earlier result."""
        self.phase, self.answer, self.failure = "ask", None, None
        self.occurrences, self.repetition, self.judgement = {}, Repetition(), new_track()


class Branch(Mutable):
    track: Track
    names: dict[str, Value] = Field(default_factory=dict)
    has_failed: bool = omitted(False)
    """Its failure is tolerated, and its writes are being undone."""


class FanOut(Mutable):
    """The progress of a `parallel`, a `for_each`, or the subtasks of a plan."""

    kind: Literal["fan_out"] = "fan_out"
    tolerate: int
    items: Value = NONE
    started: int = 0
    open: dict[int, Branch] = Field(default_factory=dict)
    approval: str = ""
    failures: list[dict[str, str]] = Field(default_factory=list)
    error: Error | None = None
    """Set once the step is bound to fail. Calls under way finish, and no other starts."""
    results: dict[str, Value] = Field(default_factory=dict)
    spilled: list[Value] = Field(default_factory=list)
    """Earlier results, stored in groups."""
    held_bytes: int = 0
    total_bytes: int = 0


class BlockProgress(Mutable):
    """The case of a `switch`, or the round of a `repeat`, that is being run."""

    kind: Literal["pass"] = "pass"
    number: int
    track: Track


class HandoffProgress(Mutable):
    """The progress of a `handoff` step."""

    kind: Literal["exchange"] = "exchange"
    track: Track
    handoffs: list[dict[str, str]] = Field(default_factory=list)
    writes: list[WriteSummary] = Field(default_factory=list)
    """Under engine revision 1, the peers' writes."""


class Job(Mutable):
    """One subtask of a supervisor's plan, with its progress and its outcome."""

    subtask: Subtask
    inherited: list[WriteSummary]
    """Nothing reads this. It stays because it is part of the state that release 0.1.0 stored."""
    writes: list[WriteSummary] = Field(default_factory=list)
    """Under engine revision 1, the subtask's writes."""
    judgement: Track = Field(default_factory=new_track)
    has_ended: bool = False
    result: Value = NONE
    error: Error | None = None


class Supervision(Mutable):
    kind: Literal["supervision"] = "supervision"
    track: Track
    """The supervisor's own turn."""
    plans: int = 0
    jobs: dict[str, Job] = Field(default_factory=dict)
    current: list[str] = Field(default_factory=list)
    fan: FanOut | None = None
    """The subtasks in `current`, while they run."""
    claims: dict[str, str] = Field(default_factory=dict)
    """Under engine revision 1, the path of the subtask that first asked for each write, by signature."""
    reports: Value = Value.of([])


class OpenCall(Mutable):
    """A call of a function that is under way."""

    number: int
    asked: ContextCall
    began_at: datetime
    call: Call | None = None
    turn: Turn | None = None
    track: Track | None = None
    """The progress of a tool call, of a request, or of an agent's step."""
    brake: FanOut = Field(default_factory=lambda: FanOut(tolerate=0))
    """Its `error` is set to stop the call."""


class FunctionProgress(Mutable):
    """The progress of a code step."""

    kind: Literal["function"] = "function"
    open: dict[str, OpenCall] = Field(default_factory=dict)
    calls_made: int = 0
    pages: list[tuple[int, Value]] = Field(default_factory=list)
    """The stored outcomes, each page with the count of outcomes up to its end. `outcomes` has the rest."""
    outcomes: list[Outcome] = Field(default_factory=list)
    last_errors: list[str] = Field(default_factory=list)
    """The keys of the calls that have failed since one last succeeded."""
    last_harmless: str = ""
    """The key of the last call that succeeded, if that changed nothing."""
    stale: list[str] = Field(default_factory=list)
    """The keys of the calls that a rerun has passed by."""
    may_repeat_writes: bool = False
    """A rerun has taken another way after a write or an approval."""
    writers: dict[str, int] = Field(default_factory=dict)
    """The numbers of the ended calls that wrote, by key."""
    unfinished: list[int] = Field(default_factory=list)
    """The numbers of the calls that may have written without the function learning so."""
    approval: str = ""
    covered: list[str] = Field(default_factory=list)
    declined: dict[str, str] = Field(default_factory=dict)
    """What a model was told of each call that was not approved, by signature."""
    has_sent_secrets: bool = False

    # The session: one run of the function, on one worker.
    session: str = ""
    queue: str = ""
    number: int = 0
    sent: int = 0
    """How many outcomes the session has."""
    advanced_at: datetime | None = None
    has_news: bool = True
    losses: int = 0
    missing_since: datetime | None = None
    """Since when no worker has had the function."""
    not_before: datetime | None = None

    # How it has ended. The first two come from the function, and the rest from the engine.
    result: Value | None = None
    error: Error | None = None
    failure: Error | None = None
    rejection: Answer | None = None
    is_stopped: bool = False

    @property
    def is_over(self) -> bool:
        endings = (self.result, self.error, self.failure, self.rejection)
        return self.is_stopped or any(ending is not None for ending in endings)

    @property
    def count(self) -> int:
        return (self.pages[-1][0] if self.pages else 0) + len(self.outcomes)

    @property
    def carried_bytes(self) -> int:
        return sum(outcome.carried_bytes for outcome in self.outcomes)

    def oldest(self, limit_bytes: int) -> list[Outcome]:
        """The first outcomes that are not stored, up to the one that reaches the limit."""
        sizes = accumulate(outcome.carried_bytes for outcome in self.outcomes)
        return self.outcomes[: sum(size_bytes < limit_bytes for size_bytes in sizes) + 1]

    def note_stored(self, count: int, page: Value) -> None:
        self.pages.append((self.count - len(self.outcomes) + count, page))
        del self.outcomes[:count]

    def note_covered(self, approval: str, signature: str) -> bool:
        """Note a write that an approval covers. Says whether that has covered the same write before."""
        is_again = (name := digest(approval, signature)[:12]) in self.covered
        self.covered += [] if is_again else [name]
        return is_again

    def forget_session(self) -> None:
        self.session, self.queue, self.sent, self.has_news = "", "", 0, True

    def begin_again(self) -> None:
        """After a person's `retry`, the calls that may have ended the function are made anew."""
        suspects = self.last_errors or filter(None, [self.last_harmless])
        self.outcomes += [Outcome(key=key, is_void=True) for key in suspects]
        self.last_errors, self.last_harmless, self.error, self.losses = [], "", None, 0

    def note_outcome(self, outcome: Outcome, *, is_harmless: bool) -> None:
        self.outcomes.append(outcome)
        if outcome.error is not None:
            self.last_errors.append(outcome.key)
        else:
            self.last_errors, self.last_harmless = [], outcome.key if is_harmless else ""


class Frame(Mutable):
    args: Value = NONE
    dispatch: Dispatch | None = None
    started_at: datetime
    spend: Spend = Field(default_factory=Spend)
    progress: (
        Annotated[
            Call | Turn | FanOut | BlockProgress | HandoffProgress | Supervision | FunctionProgress,
            Field(discriminator="kind"),
        ]
        | None
    ) = None

"""What a task keeps of transcripts: their newest messages, references to the rest, and their sizes."""

from itertools import accumulate
from typing import Literal

from pydantic import Field

from retinue.schemas.base import Frozen, Mutable, omitted
from retinue.schemas.payloads.transcript import Compaction, Message, Part, Role, Stored, View, after, count_of
from retinue.schemas.values.value import Value

LogName = Literal["earlier", "own"]

_PLACEHOLDER_BYTES = 128


class Entry(Frozen):
    """One message, as a `model_call` event lists it. A text that another event holds is not repeated."""

    role: Role
    text: str = omitted("")
    event: str = omitted("")
    """The start of the hash of the `model_call` or `tool_call` that holds the text."""
    input_of: str = omitted("")
    """The path of the step whose `step_started` holds the text."""
    answer_of: int = omitted(0)
    """The round whose `round_ended` holds the text."""
    label: str = omitted("")
    tool: str = omitted("")
    did_nothing: bool = omitted(False)
    result_id: str = omitted("")


class Listed(Frozen):
    """A reference to all the messages that an earlier `model_call` lists for one log."""

    event: str
    log: LogName
    count: int


class Rounds(Frozen):
    """A reference to the messages and answers of a range of rounds, whose texts are in the rounds' own events."""

    first: int
    last: int


Listing = Entry | Listed | Rounds


class Extent(Frozen):
    count: int = 0
    size_bytes: int = 0
    images: int = 0

    def plus(self, other: "Extent", times: int = 1) -> "Extent":
        return Extent(**{name: own + times * getattr(other, name) for name, own in self})


class Log(Mutable):
    """An append-only list of messages."""

    parts: list[Part] = Field(default_factory=list)
    extent: Extent = Extent()
    carried_bytes: int = 0
    """How much `parts` adds to a payload."""
    listing: list[Listing] = Field(default_factory=list)
    """The same messages, for the next `model_call` event."""

    def append(self, message: Message, entry: Entry | None = None) -> None:
        """Add a message. Without an `entry`, the ledger lists the message's own text."""
        extent = Extent(count=1, size_bytes=message.size_bytes, images=len(message.images))
        self._add([message], extent, [entry or Entry(role=message.role, text=message.text)])

    def extend(self, other: "Log") -> None:
        self._add(other.parts, other.extent, other.listing)

    def since(self, start: Extent, listing: list[Listing]) -> "Log":
        rest = Log()
        rest._add(after(self.parts, start.count), self.extent.plus(start, -1), listing)
        return rest

    def first_parts(self, limit_bytes: int) -> list[Part]:
        """The first parts that fit the limit, and at least two, so that storing them always shrinks the log."""
        sizes = accumulate(_carried_bytes([part]) for part in self.parts)
        return self.parts[: max(sum(size_bytes <= limit_bytes for size_bytes in sizes), 2)]

    def note_stored(self, parts: list[Part], value: Value) -> None:
        """Replace the first parts with a reference to `value`, in which they are stored."""
        self.parts[: len(parts)] = [Stored(value=value, count=count_of(parts))]
        self.carried_bytes = _carried_bytes(self.parts)

    def _add(self, parts: list[Part], extent: Extent, listing: list[Listing]) -> None:
        self.parts += parts
        self.listing += listing
        self.extent = self.extent.plus(extent)
        self.carried_bytes += _carried_bytes(parts)


def _carried_bytes(parts: list[Part]) -> int:
    return sum(len(part.__pydantic_serializer__.to_json(part)) for part in parts)


class TokenCount(Frozen):
    """The input tokens that a server reported for the last request, and the transcript's size at that time."""

    model: str
    tokens: int
    size_bytes: int


class KnownHead(Frozen):
    digest: str = ""
    size_bytes: int = 0
    stored: Value | None = None


class Compacted(Frozen):
    view: View
    summary: str
    hidden_bytes: int


class Transcript(Mutable):
    revision: Literal[2]
    """Distinguishes this from a transcript of revision 1."""
    earlier: Log = Field(default_factory=Log)
    """The messages of a conversation's earlier rounds."""
    own: Log = Field(default_factory=Log)
    """The messages of this turn."""
    head: KnownHead = KnownHead()
    view: View = View()
    summary: str = ""
    hidden_bytes: int = 0
    """How many bytes the view leaves out."""
    hidden_images: int = 0
    counted: TokenCount | None = None
    bytes_per_token: float = 3
    """The ratio for estimates while `counted` is None."""
    requests: int = 0
    has_results: bool = False
    accepted: int = 0
    """How many messages there were in the last request that the model answered."""
    has_secrets: bool = omitted(False)
    """A request has had a secret in its messages, which all later ones are taken to repeat."""

    # The remaining fields describe the turn in progress.
    from_people: bool = False
    """The agent has been told more than its input."""
    last_call: str = ""
    new_result_bytes: int = 0
    """The size of the results that the model has not seen yet."""
    anchors_at_bytes: int = 0
    """The size of `own` when the anchors were last listed."""
    compaction: Compaction | None = None
    """A plan that is waiting for its summary."""
    smallest_bytes: int = 0
    """The transcript's size when a compaction last found nothing to do."""
    overflows: list[tuple[int, int]] = Field(default_factory=list)
    """The size and the `max_tokens` of each request in a row that the server has refused for its length."""
    overflow_said: str = ""
    window_guesses: dict[str, int] = Field(default_factory=dict)
    """A guess at each model's window, when its server has called a request too long without stating the limit."""
    was_refused: bool = False
    """The provider refused the last request because of its content."""
    before_fallback: Compacted | None = None
    """The view to restore after a compaction for a fallback model, whose window may be smaller."""

    @property
    def extent(self) -> Extent:
        return self.earlier.extent.plus(self.own.extent)

    @property
    def size_bytes(self) -> int:
        """The size of the prompt as the model sees it."""
        return self.head.size_bytes + self.extent.size_bytes - self.hidden_bytes

    def logs(self) -> dict[LogName, Log]:
        return {"earlier": self.earlier, "own": self.own}

    def withhold(self, start: int, end: int) -> None:
        self.view = self.view.model_copy(update={"withheld": [*self.view.withheld, (start, end)]})
        # A placeholder may be longer than the message that it stands for.
        self.hidden_bytes -= (end - start) * _PLACEHOLDER_BYTES

    def for_next_turn(self) -> "Transcript":
        if (before := self.before_fallback) is not None:
            self.view, self.summary, self.hidden_bytes = before.view, before.summary, before.hidden_bytes
            self.counted = None
            self.drop_reasoning()
        return Transcript(**{name: value for name, value in self if name not in _OF_ONE_TURN})

    def drop_reasoning(self) -> None:
        """Hide all reasoning so far.

        Some providers bind reasoning to everything before it, so it is invalid after an edit.
        """
        self.view = self.view.model_copy(update={"reasoning_from": self.extent.count})


_OF_ONE_TURN = (
    *("from_people", "last_call", "new_result_bytes", "anchors_at_bytes"),
    *(
        "compaction",
        "smallest_bytes",
        "overflows",
        "overflow_said",
        "window_guesses",
        "was_refused",
        "before_fallback",
    ),
)


class AgentHistory(Mutable):
    transcript: Transcript = Field(default_factory=lambda: Transcript(revision=2))
    dialogue_from: Extent = Extent()
    """Where in the dialogue the rounds begin that this agent had no part in."""
    ends_in_a_note: bool = False
    """The last message is not the agent's own, but a note of what the user was answered."""
    images: list[str] = Field(default_factory=list)
    anchors: list[str] = Field(default_factory=list)
    """The newest anchors that the agent was shown, which it may still refer to. The same holds for `images`."""


class RoundTurns(Mutable):
    """One agent's finished turns in the round under way."""

    history: AgentHistory
    """The agent's history, with those turns in its transcript's `own`."""
    saw_message: bool
    answer: str
    """The digest of the agent's last answer."""


class History(Mutable):
    """What a conversation's agents remember. Agents are named `team/agent`, since sub-teams take part too."""

    agents: dict[str, AgentHistory] = Field(default_factory=dict)
    """Each agent's history at the end of the last round."""
    turns: dict[str, RoundTurns] = Field(default_factory=dict)
    dialogue: Log = Field(default_factory=Log)
    """Each message with its answer, since the last round in which every agent had a turn."""
    chat: Log | None = omitted(None)
    """In a team that has a code step, each message and each answer as it was."""
    last_round: int = 0
    given: list[Message] = omitted([])
    """In a task that is no conversation, the earlier messages that its caller has sent with it."""
    is_secret: bool = omitted(False)
    """The ledger is not to have the texts of `given`."""
    prelude: str = ""
    """What is known of the rounds that ran under revision 1."""

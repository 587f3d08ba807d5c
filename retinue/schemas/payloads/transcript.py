"""What an agent has been told and has said: an append-only list of messages, and a view that compacts it.

Compaction never rewrites a message. It moves the positions in the `View`, so a shortened result can be
read again, and the ledger can rebuild any prompt from the messages and the view.
"""

from collections.abc import Sequence
from typing import Any, Literal

from retinue.schemas.base import Frozen, omitted
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.document import Attachment
from retinue.schemas.values.value import Value, encode

# What servers add around a message, such as role markers.
MESSAGE_TOKENS = 32
# Providers scale an image down, and most then count under 2,000.
IMAGE_TOKENS = 5000

Role = Literal["user", "brief", "note", "refusal", "assistant", "tool"]
"""The first four reach the model as user messages.

`user` is a step's input or a person's words, which compaction keeps. `brief` is the engine's instruction
for one turn, `note` is anything else that the engine reports, and `refusal` says why an answer did not count.
"""


class ToolOffer(Frozen):
    """A granted tool, as the model sees it."""

    name: str
    description: str
    parameters: JsonSchema


class RequestedCall(Frozen):
    """A tool call as the model wrote it. The arguments are text, and may not be JSON."""

    id: str
    name: str
    arguments: str


class Head(Frozen):
    """The part of a prompt that comes before its messages."""

    instructions: str
    tools: list[ToolOffer] = omitted([])
    summary: str = omitted("")
    """Replaces the messages that the view has summarised."""


class Message(Frozen):
    role: Role
    text: str = omitted("")
    stored: Value | None = omitted(None)
    """The whole of a large input or result. `text` is then only its start."""
    images: list[str] = omitted([])
    documents: list[Attachment] = omitted([])

    calls: list[RequestedCall] = omitted([])
    original: dict[str, Any] | None = omitted(None)
    """A reply that has reasoning, in Pydantic AI's format. It goes back unchanged until the prompt is edited."""

    call_id: str = omitted("")
    tool: str = omitted("")
    result_id: str = omitted("")
    """The agent reads a shortened result again by this id. A provider's call ids may repeat."""
    label: str = omitted("")
    """A prefix of a result, which stays when the result is shortened."""
    did_nothing: bool = omitted(False)
    """The call was refused, or failed without acting."""
    is_sensitive: bool = omitted(False)
    """The result is shortened to nothing, since masking would not recognise a part of a secret that the agent quoted.
    """

    @property
    def text_bytes(self) -> int:
        return self.stored.size_bytes if self.stored else len(self.text.encode())

    @property
    def size_bytes(self) -> int:
        """An upper bound on the message's tokens: no tokeniser in use gives more than one for each byte."""
        names = [
            self.label,
            self.call_id,
            self.tool,
            *(call.id + call.name + call.arguments for call in self.calls),
        ]
        said = self.text_bytes + len("".join(names).encode()) + len(self.calls) * MESSAGE_TOKENS
        with_reasoning = len(encode(self.original)) if self.original else 0
        return max(said, with_reasoning) + MESSAGE_TOKENS + self.attached_bytes

    @property
    def attached_bytes(self) -> int:
        return len(self.images) * IMAGE_TOKENS + sum(it.size_bytes for it in self.documents)


class Stored(Frozen):
    """A run of messages in ClickHouse. The value is a list of parts, so it may refer to earlier ones."""

    value: Value
    count: int
    skip: int = omitted(0)
    """How many of the value's first messages come before this run."""


Part = Message | Stored


def count_of(parts: Sequence[Part]) -> int:
    return sum(part.count if isinstance(part, Stored) else 1 for part in parts)


def after(parts: Sequence[Part], skip: int) -> list[Part]:
    """The parts without their first `skip` messages."""
    for index, part in enumerate(parts):
        if skip <= 0:
            return list(parts[index:])
        if isinstance(part, Stored) and skip < part.count:
            rest = Stored(value=part.value, count=part.count - skip, skip=part.skip + skip)
            return [rest, *parts[index + 1 :]]
        skip -= count_of([part])
    return []


class View(Frozen):
    """How a transcript is shown. Each position is a number of messages."""

    people_from: int = omitted(0)
    """Before this position, even people's messages are replaced by the summary.

    That is a long conversation's last resort.
    """
    summarised: int = omitted(0)
    """Before this position, the summary replaces everything except people's messages."""
    shortened: int = omitted(0)
    """Before this position, each tool result shows only its start."""
    cut: int = omitted(0)
    cut_bytes: int = omitted(0)
    """How much is shown of each result from `shortened` to `cut`, which were too large to show whole even once."""
    reasoning_from: int = omitted(0)
    turn_start: int = omitted(0)
    """The start of the turn that was in progress when the summary was written."""
    listed_results: int = omitted(0)
    """How many of the newest summarised results are listed with their ids."""
    withheld: list[tuple[int, int]] = omitted([])
    """Runs of messages that a provider has refused. Sending them again would fail every later round."""


class Compaction(Frozen):
    """A plan for making a transcript smaller."""

    view: View
    size_bytes: int
    """The size of the messages under that view."""
    results_shortened: int
    material_bytes: int
    """The size of the material that a model has to summarise first. With 0, the plan needs no summary."""
    line_bytes: int
    """The most that one message adds to that material."""
    result_bytes: int
    """How much of each result the material has."""

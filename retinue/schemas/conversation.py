"""A task that takes many messages, and runs its flow once for each."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from retinue.schemas.base import Frozen, Section, omitted
from retinue.schemas.envelope import Error, Meta, Priority

GATE_SCHEMA = {"work": "bool", "reply": "string"}
GATE_DUTY = "Say whether this message asks for the team's `work`. If it is only small talk, give a short `reply` to it."

BUSY = "busy"
"""The type of the error with which `say` declines a message for now. Its detail has the message's `seen`."""


class Utterance(Section):
    """The argument of the update `say`."""

    input: Any
    id: Annotated[str, Field(max_length=200)] = ""
    """A message that comes again with its id gets the same reply. By default, the update's id."""
    priority: Priority = "normal"
    seen: int | None = None
    """The last round whose reply its sender has read. By default, the last that has ended."""
    fails: bool = False
    """In a trial, its first step fails."""
    stream: bool = omitted(False)
    """The text of its answer is passed on as the model writes it."""


class Response(Frozen):
    round: int
    """The number of the round. A round is one message and its response."""
    kind: Literal["answer", "question", "chat", "failed", "rejected", "blocked"]
    """What sort of response it is. `answer` means that the flow ran and gave a result."""
    data: Any = None
    """For an `answer`, the flow's result. Otherwise a text."""
    error: Error | None = None
    """Why the round failed, if it did."""
    anchor: str | None = None
    """The id by which later messages can refer to this answer, if the team uses anchors."""
    refers_to: list[str] = Field(default_factory=list)
    """The anchors that the message was understood to refer to."""
    states: dict[str, str] = Field(default_factory=dict)
    """The current state of each agent that has `states`."""
    meta: Meta = Field(default_factory=Meta)
    """The round's tokens, cost, time and warnings."""

    def with_warning(self, message: str) -> Self:
        meta = self.meta.model_copy(update={"warnings": [*self.meta.warnings, message]})
        return self.model_copy(update={"meta": meta})


class MessageStatus(Frozen):
    """What a conversation knows of one message. It is the reply to the query `message_status`."""

    since: datetime
    """None of the events of the message's round is older."""
    round: int | None = None
    """None while the message waits for its turn."""
    unanswered: Utterance | None = None
    response: Response | None = None
    """The conversation keeps only the last few."""
    refusal: str | None = None
    """Why the message started no round when its turn came."""

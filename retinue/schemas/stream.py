"""What a caller sees of a task or a round while it runs."""

from typing import Literal

from retinue.schemas.base import Frozen, omitted
from retinue.schemas.conversation import Response
from retinue.schemas.envelope import Envelope
from retinue.schemas.values.value import digest

WAITING_TEXT = "A colleague has to look at this first. I will get back to you as soon as that is done."
QUEUED_TEXT = (
    "I am still waiting for a colleague on your earlier request. I will answer this message right after."
)

_REJECTED_TEXT = "A colleague did not approve this, so I have not gone on with it."
_BLOCKED_TEXT = (
    "Your earlier request did not go through, so I have not acted on this one. What would you like to do?"
)
_FAILED_TEXT = "I am sorry, I could not finish this."

Ending = Literal["", "tool_calls", "retry"]


class StreamEvent(Frozen):
    """One event of a stream. Only the fields that its kind has are set."""

    kind: Literal["text", "discard", "step_started", "step_ended", "tool_call", "hold", "queued", "end"]
    """What has happened. `text` adds to the answer, `discard` withdraws the text so far, and `end` comes last."""
    text: str = omitted("")
    """More of the answer. For `hold`, `queued`, and an `end` with no answer, a sentence that is fit for a customer."""
    reason: Ending = omitted("")
    """Why the text so far is to be discarded: the model went on to call tools, or its attempt is void."""
    step: str = omitted("")
    """The step that has started, ended or called a tool."""
    tool: str = omitted("")
    """For `tool_call`, the tool's name."""
    status: str = omitted("")
    """For `step_ended` and `tool_call`, how the step or the call ended."""
    hold_id: str = omitted("")
    """For `hold`, the id of the hold."""
    result: Envelope | Response | None = omitted(None)
    """For `end`, the task's envelope or the round's response."""


class Piece(Frozen):
    """A part of the text of one model request, on its way from a worker to those who follow the answer."""

    stream: str
    asked_at: int
    """When the workflow made the request, in microseconds. The newest request is the one that counts."""
    number: int
    request_id: str
    text: str = ""
    ending: Ending = ""
    """Set on a request's last piece, if its text is not the answer."""


def in_place_of_an_answer(result: Envelope | Response) -> str:
    """What to tell a customer who gets no answer, or "" if the result is one."""
    ending = result.status if isinstance(result, Envelope) else result.kind
    if ending in ("success", "answer", "chat", "question"):
        return ""
    return {"rejected": _REJECTED_TEXT, "blocked": _BLOCKED_TEXT}.get(ending, _FAILED_TEXT)


def stream_id(task_id: str, message_id: str = "") -> str:
    return digest(task_id, message_id)[:32]

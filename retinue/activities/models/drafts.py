"""The part of a reply that may be shown while the model is still writing it."""

import re

from pydantic_ai import messages as ai

from retinue.analytics.streams import PieceWriter
from retinue.schemas.payloads.calls import ModelReply, Streaming
from retinue.schemas.stream import Ending, Piece

_TAG = re.compile(r"</?think(?:ing)?>", re.IGNORECASE)
_START_OF_A_TAG = re.compile(r"</?(?:t|th|thi|thin|think|thinki|thinkin|thinking)?$", re.IGNORECASE)

OPENS_NO_TAG = re.compile("deepseek-r1|qwq|thinking|nemotron|minimax-m")
"""The chat templates of these models put `<think>` into the prompt, so a reply begins in mid-thought."""


def showable(text: str, *, starts_in_thought: bool = False) -> str:
    """The start of a reply that is neither reasoning, nor white space that the answer will be stripped of."""
    if tags := list(_TAG.finditer(text)):
        last = tags[-1]
        text = text[last.end() :] if last[0].startswith("</") else text[: tags[0].start()]
    elif starts_in_thought:
        return ""
    return _START_OF_A_TAG.sub("", text).strip()


class Draft:
    """One request's text. The writer asks for a piece when it is ready to insert one."""

    def __init__(self, writer: PieceWriter, streaming: Streaming, request_id: str) -> None:
        self._writer, self._streaming, self._request_id = writer, streaming, request_id
        self.starts_in_thought = False
        self._parts: list[str] = []
        self._sent, self._number = "", 0
        self._ending: Ending = ""
        self._is_over = False

    @property
    def lacked_an_opening_tag(self) -> bool:
        first = _TAG.search("".join(self._parts))
        return first is not None and first[0].startswith("</")

    def take(self, event: ai.ModelResponseStreamEvent) -> None:
        if isinstance(event, ai.PartStartEvent) and isinstance(event.part, ai.ThinkingPart):
            self.starts_in_thought = False  # The server keeps the reasoning apart.
        elif text := text_in(event):
            self._parts.append(text)
            self._writer.write_soon(self._next_piece)

    def close(self, reply: ModelReply | None) -> None:
        """`reply` is None if the request has failed."""
        if reply is None or reply.fault or reply.finish == "cut_off":
            self._ending = "retry"
        elif reply.calls:
            self._ending = "tool_calls"
        self._writer.write_soon(self._next_piece)

    def _next_piece(self) -> Piece | None:
        if self._is_over:
            return None
        shown = showable(
            "".join(self._parts),
            starts_in_thought=self.starts_in_thought,
        )
        # A tag has shown that what was sent was reasoning.
        ending = self._ending if shown.startswith(self._sent) else "retry"
        text, self._is_over = "" if ending == "retry" else shown[len(self._sent) :], bool(ending)
        if not (self._sent if ending else text):
            return None
        self._sent, self._number = self._sent + text, self._number + 1
        return Piece(
            stream=self._streaming.stream,
            asked_at=self._streaming.asked_at,
            number=self._number - 1,
            request_id=self._request_id,
            # A server may split an emoji between two chunks.
            text=text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"),
            ending=ending,
        )


def text_in(event: ai.ModelResponseStreamEvent) -> str:
    if isinstance(event, ai.PartStartEvent) and isinstance(event.part, ai.TextPart):
        return event.part.content
    if isinstance(event, ai.PartDeltaEvent) and isinstance(event.delta, ai.TextPartDelta):
        return event.delta.content_delta
    return ""

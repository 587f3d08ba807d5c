"""The transcript and the model request of engine revision 1, for the tasks that release 0.1.0 started.

Nothing here may change: the texts are in events' hashes, and a request's size decides where a workflow
task ends.
"""

from pydantic import Field

from retinue.schemas.base import Mutable
from retinue.schemas.errors import clip
from retinue.schemas.limits import EXCERPT_BYTES, KIB, LONG_PROMPT_BYTES
from retinue.schemas.payloads.calls import ModelCall, Round
from retinue.schemas.payloads.transcript import Head, Message, ToolOffer
from retinue.schemas.values.value import Value, as_text

_WHOLE_ROUNDS = 3
_CONDENSED_BYTES = 16 * KIB


class ShortTranscript(Mutable):
    """The last rounds whole, and a line for each call before them."""

    rounds: list[Round] = Field(default_factory=list)
    condensed: list[str] = Field(default_factory=list)
    dropped: int = 0
    from_people: list[str] = Field(default_factory=list)

    def tell(self, text: str) -> None:
        self.from_people = [*self.from_people[-4:], clip(text, EXCERPT_BYTES)]

    def add(self, finished: Round) -> None:
        self.rounds.append(finished)
        if len(self.rounds) <= _WHOLE_ROUNDS:
            return
        oldest = self.rounds.pop(0)
        for call, result in zip(oldest.calls, oldest.results, strict=True):
            self.condensed.append(
                f"- {clip(call.name, 64)}({_line(call.arguments, 200)}): {_line(result, 300)}"
            )
        if oldest.refusal:
            self.condensed.append(f"- {_line(oldest.refusal, 300)}")
        size_bytes = sum(len(line.encode()) for line in self.condensed)
        while size_bytes > _CONDENSED_BYTES:
            size_bytes -= len(self.condensed.pop(0).encode())
            self.dropped += 1

    @property
    def earlier(self) -> str:
        if not self.condensed:
            return "\n\n".join(self.from_people)
        left_out = [f"- ({self.dropped} before these are left out)"] if self.dropped else []
        return "\n".join(["Your earlier steps, shortened:", *left_out, *self.condensed, *self.from_people])


def _line(text: str, limit_bytes: int) -> str:
    return " ".join(clip(text, limit_bytes).split())


class ShortRequest(ModelCall):
    instructions: str
    input: Value
    anchors: str = ""
    """The anchors come before the input, and again at the end of a long prompt."""
    images: list[str] = Field(default_factory=list)
    earlier: str = ""
    """The condensed rounds."""
    rounds: list[Round] = Field(default_factory=list)
    tools: list[ToolOffer] = Field(default_factory=list)

    @property
    def reminder(self) -> str:
        told = (text for finished in self.rounds for text in finished.results)
        size = self.input.size_bytes + len(self.earlier) + sum(map(len, told))
        return self.anchors if size > LONG_PROMPT_BYTES else ""

    @property
    def head(self) -> Head:
        return Head(instructions=self.instructions, tools=self.tools)

    def messages(self) -> list[Message]:
        given = "" if self.input.data is None else as_text(self.input.data)
        messages = [
            Message(role="note", text=self.anchors),
            Message(role="user", text=given, stored=self.input if self.input.ref else None),
            Message(role="note", text=self.earlier),
        ]
        for finished in self.rounds:
            messages.append(Message(role="assistant", calls=finished.calls, original=finished.message))
            messages += [
                Message(role="tool", text=told, call_id=call.id, tool=call.name)
                for call, told in zip(finished.calls, finished.results, strict=True)
            ]
            messages.append(Message(role="refusal", text=finished.refusal or ""))
        return [*messages, Message(role="note", text=self.reminder, images=self.images)]

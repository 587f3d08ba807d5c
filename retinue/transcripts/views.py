"""What a model is shown of a transcript. The worker builds prompts with this, and the ledger rebuilds them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from retinue.schemas.errors import clip
from retinue.schemas.payloads.transcript import Compaction, Message, View
from retinue.transcripts import wording

START_BYTES = 300
"""How much of a shortened result stays."""

_MARKER_BYTES = 150
_LISTED_BYTES = 50


@dataclass(frozen=True)
class Shown:
    position: int
    message: Message
    limit_bytes: int | None = None
    """Set if only the start of the message's text is shown."""

    @property
    def size_bytes(self) -> int:
        message = self.message
        if self.limit_bytes is None:
            return message.size_bytes
        left_out = max(message.text_bytes - self.limit_bytes, 0) + message.attached_bytes
        return message.size_bytes - left_out + _MARKER_BYTES

    @property
    def needs_stored_text(self) -> bool:
        return self.message.stored is not None and (self.limit_bytes or START_BYTES + 1) > START_BYTES

    def text(self, stored_text: str | None = None) -> str:
        message = self.message
        text = message.text if stored_text is None else stored_text
        if self.limit_bytes is not None:
            text = (
                ""
                if message.is_sensitive and self.limit_bytes <= START_BYTES
                else start_of(text, self.limit_bytes)
            )
            text += wording.shortened(message.result_id, message.text_bytes, len(text))
        return message.label + text


def start_of(text: str, limit_bytes: int) -> str:
    return text[:limit_bytes].encode()[:limit_bytes].decode(errors="ignore")


def limited(position: int, message: Message, limit_bytes: int | None) -> Shown:
    """Show a message under a limit. A result is shortened only if that saves something."""
    size_bytes = message.text_bytes + sum(it.size_bytes for it in message.documents)
    saves = limit_bytes and message.role == "tool" and size_bytes > limit_bytes + 2 * _MARKER_BYTES
    return Shown(position, message, limit_bytes if saves else None)


def without_withheld(messages: Sequence[Message], start: int, view: View) -> list[Message]:
    """Replace the withheld messages with placeholders.

    `start` is the first message's position. The agent's own replies stay, so it knows which calls it has
    made.
    """
    withheld = {position for run in view.withheld for position in range(*run)}
    return [
        message.model_copy(
            update={"text": wording.withheld(message), "stored": None, "images": [], "documents": []}
        )
        if position in withheld and message.role in ("user", "note", "tool")
        else message
        for position, message in enumerate(messages, start)
    ]


def shown(messages: Sequence[Message], view: View, summary: str) -> list[Shown]:
    """The messages as the view shows them. `messages` begin at `view.people_from`."""
    numbered = list(enumerate(messages, view.people_from))
    older = numbered[: view.summarised - view.people_from]
    # The last instruction may be that of the turn under way.
    last_brief = max((position for position, message in older if message.role == "brief"), default=None)
    kept = [
        Shown(position, message)
        for position, message in older
        if message.role == "user" or position == last_brief
    ]
    if earlier := sum(item.position < view.turn_start for item in kept):
        under_way = [_note(wording.MESSAGE_UNDER_WAY), *kept[earlier:]] if kept[earlier:] else []
        kept = [_note(wording.EARLIER_MESSAGES), *kept[:earlier], *under_way]
    if summary:
        kept.append(_note(wording.summary_note(summary)))
    if view.listed_results and (
        results := [message for _, message in older if message.result_id][-view.listed_results :]
    ):
        starts = [
            "" if message.is_sensitive else " ".join(start_of(message.text, _LISTED_BYTES).split())
            for message in results
        ]
        listed = [
            (message.tool, start, message.result_id) for message, start in zip(results, starts, strict=True)
        ]
        kept.append(_note(wording.result_list(listed)))
    return kept + [_in_view(position, message, view) for position, message in numbered[len(older) :]]


def _note(text: str) -> Shown:
    return Shown(-1, Message(role="note", text=text))


def _in_view(position: int, message: Message, view: View) -> Shown:
    if message.original and position < view.reasoning_from:
        message = message.model_copy(update={"original": None})
    limit_bytes = (
        START_BYTES if position < view.shortened else view.cut_bytes if position < view.cut else None
    )
    return limited(position, message, limit_bytes)


def material(messages: Sequence[Message], view: View, summary: str, plan: Compaction) -> str:
    """The text that a model is given to summarise, so that `plan` can replace `view`."""
    return "\n\n".join(
        [*filter(None, [summary and f"earlier summary: {summary}"]), *_lines(messages, view, plan)]
    )


def _lines(messages: Sequence[Message], view: View, plan: Compaction) -> Iterator[str]:
    for position, message in enumerate(messages, view.people_from):
        is_folded = message.role == "user" and position < plan.view.people_from
        if is_folded or view.summarised <= position < plan.view.summarised:
            yield line_of(message, plan.line_bytes, plan.result_bytes)


def line_of(message: Message, limit_bytes: int, result_bytes: int = START_BYTES) -> str:
    speaker = {"user": "user", "assistant": "agent", "tool": "result"}.get(message.role, "engine")
    calls = [f"{call.name}({call.arguments})" for call in message.calls]
    said = "\n".join(
        filter(None, [limited(0, message, START_BYTES if message.stored else result_bytes).text(), *calls])
    )
    return clip(f"{speaker}: {said}", limit_bytes)

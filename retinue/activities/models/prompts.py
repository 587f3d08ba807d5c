"""Loads what a request only refers to: its head, its stored messages and results, its images and its documents."""

from dataclasses import dataclass, field

from retinue.activities.transcripts import Transcripts
from retinue.activities.values import Values
from retinue.schemas.payloads.calls import ModelRequest
from retinue.schemas.payloads.revision1 import ShortRequest
from retinue.schemas.payloads.transcript import Head, Message, count_of
from retinue.schemas.team_file.contract import unsigned
from retinue.schemas.values.image import Image
from retinue.transcripts import views, wording
from retinue.transcripts.views import Shown


@dataclass(frozen=True)
class FullPrompt:
    head: Head
    messages: list[Message]
    """The messages, each with the text and the images that the model is to see."""
    images: dict[str, Image]
    earlier_replies: int = 0
    """How many of the model's replies come before the step's input."""
    pdfs: dict[str, bytes] = field(default_factory=dict)
    """The documents that the messages still have. Any other has become a part of its message's text."""

    @property
    def text_bytes(self) -> int:
        return sum(
            len(text.encode())
            for text in [self.head.instructions, *(message.text for message in self.messages)]
        )


class Prompts:
    def __init__(self, values: Values, transcripts: Transcripts) -> None:
        self._values = values
        self._transcripts = transcripts

    async def full(self, request: ModelRequest | ShortRequest) -> FullPrompt:
        if isinstance(request, ShortRequest):
            shown = [Shown(*pair) for pair in enumerate(request.messages())]
            return await self._load_contents(request.head, shown, request.is_signed)
        head, view = Head.model_validate(await self._values.data_of(request.head)), request.messages.view
        messages = await self._transcripts.load(request.messages)
        if request.compaction is not None:
            material = Message(
                role="user", text=views.material(messages, view, head.summary, request.compaction)
            )
            return await self._load_contents(head, [Shown(0, material)], request.is_signed)
        shown = views.shown(_with_newest_images(messages, request.images), view, head.summary)
        turn_start = count_of(request.messages.earlier)
        earlier_replies = sum(
            item.message.role == "assistant" and item.position < turn_start for item in shown
        )
        return await self._load_contents(head, shown, request.is_signed, earlier_replies, request.has_vision)

    async def _load_contents(
        self,
        head: Head,
        shown: list[Shown],
        is_signed: bool,
        earlier_replies: int = 0,
        has_vision: bool = False,
    ) -> FullPrompt:
        messages, pdfs = [], {}
        for item in shown:
            text = item.text(
                await self._transcripts.text_of(item.message) if item.needs_stored_text else None
            )
            files = []
            if item.limit_bytes is not None and item.message.documents:
                text += wording.documents_left_out(len(item.message.documents))
            for attachment in item.message.documents if item.limit_bytes is None else ():
                document = await self._values.document(attachment.reference.model_dump())
                if attachment.as_file and has_vision:
                    pdfs[attachment.reference.stored] = document.content
                    files.append(attachment)
                else:
                    text += wording.document_text(attachment.reference.stored, document.text)
            if is_signed and item.message.role in ("user", "note", "tool"):
                text = unsigned(text)
            images = item.message.images if item.limit_bytes is None else []
            messages.append(
                item.message.model_copy(update={"text": text, "images": images, "documents": files})
            )
        images_by_ref = {ref: await self._values.image(ref) for message in messages for ref in message.images}
        return FullPrompt(head, messages, images_by_ref, earlier_replies, pdfs)


def _with_newest_images(messages: list[Message], count: int) -> list[Message]:
    result = []
    for message in reversed(messages):
        if (left_out := len(message.images) - count) > 0:
            label = message.label + wording.images_left_out(left_out)
            message = message.model_copy(update={"images": message.images[left_out:], "label": label})
        count -= len(message.images)
        result.append(message)
    return result[::-1]

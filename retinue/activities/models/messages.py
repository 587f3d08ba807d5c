"""Turns a transcript into Pydantic AI's messages, in a form that a strict server accepts."""

import re
from dataclasses import replace
from itertools import groupby
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import messages as ai

from retinue.activities.models.connections import Connection
from retinue.activities.models.prompts import FullPrompt
from retinue.schemas.payloads.transcript import Message
from retinue.schemas.values.document import PDF
from retinue.schemas.values.value import digest
from retinue.transcripts import wording

RESPONSE = TypeAdapter(ai.ModelResponse)

_MISTRAL_MODELS = re.compile("(mi|mini|magi|code|dev)stral|mixtral|pixtral")
_MISTRAL_IDS = "[A-Za-z0-9]{9}"
_PLAIN_IDS = "[A-Za-z0-9_-]{1,40}"


def join_texts(texts: list[str]) -> str:
    """Join texts into one message. Some providers refuse an empty one."""
    return "\n\n".join(filter(str.strip, texts)) or "Begin."


def messages_of(prompt: FullPrompt, connection: Connection) -> list[ai.ModelMessage]:
    vendor, messages = connection.endpoint.vendor, list[ai.ModelMessage]()
    is_mistral = vendor == "mistral" or bool(_MISTRAL_MODELS.search(connection.family))
    is_strict = vendor in ("openai", "azure", "anthropic", "bedrock") or re.search(
        "claude|^gpt", connection.family
    )
    # Any other server gets its ids back as they came: some keep a signature or the tool's name in them.
    calls = _Calls(_MISTRAL_IDS if is_mistral else _PLAIN_IDS if is_strict else r"\S+")
    for is_reply, run in groupby(prompt.messages, lambda message: message.role == "assistant"):
        if is_reply:
            messages += [calls.made_acceptable(_response_of(reply, connection)) for reply in run]
            continue
        together = list(run)
        results = [calls.result(message) for message in together if message.role == "tool"]
        said = _user_parts(together, prompt, is_needed=not results)
        if results and said and is_mistral:
            # Mistral's models refuse a user's message straight after a tool's result.
            messages += [ai.ModelRequest(results), ai.ModelResponse([ai.TextPart(wording.NO_REPLY)])]
            results = []
        messages.append(ai.ModelRequest([*results, *said]))
    opening: Any = messages[0].parts
    return [ai.ModelRequest([ai.SystemPromptPart(prompt.head.instructions), *opening]), *messages[1:]]


class _Calls:
    """Gives each call an id that is unique and that the server accepts, and gives its result the same.

    A server may send no id, or the same one in every reply, and a fallback gets the ids of another server.
    An id depends only on what came before it, so a request still begins with the previous one.
    """

    def __init__(self, accepted: str) -> None:
        self._accepted = re.compile(accepted)
        self._ids: set[str] = set()
        self._unanswered: list[tuple[str, ai.ToolCallPart]] = []

    def made_acceptable(self, response: ai.ModelResponse) -> ai.ModelResponse:
        self._unanswered = []
        parts = [self._call(it) if isinstance(it, ai.ToolCallPart) else it for it in response.parts]
        return replace(response, parts=parts)

    def result(self, message: Message) -> ai.ToolReturnPart:
        waiting = self._unanswered
        _, call = waiting.pop(next(n for n, (id, _) in enumerate(waiting) if id == message.call_id))
        return ai.ToolReturnPart(call.tool_name, message.text, call.tool_call_id)

    def _call(self, call: ai.ToolCallPart) -> ai.ToolCallPart:
        id = call.tool_call_id
        if id in self._ids or not self._accepted.fullmatch(id):
            id = digest(id, len(self._ids))[:9]
        self._ids.add(id)
        # The name may be one that the model made up, or a tool's own with its dots.
        name = re.sub("[^A-Za-z0-9_-]", "_", call.tool_name)[:64] or "unnamed"
        self._unanswered.append((call.tool_call_id, replace(call, tool_call_id=id, tool_name=name)))
        return self._unanswered[-1][1]


def _response_of(reply: Message, connection: Connection) -> ai.ModelResponse:
    """Convert a reply. Its reasoning goes back only to the provider that wrote it.

    An empty one gets a placeholder, or it would be dropped and leave two user messages in a row.
    """
    text, calls = reply.text, [ai.ToolCallPart(call.name, call.arguments, call.id) for call in reply.calls]
    if reply.original is not None:
        response = RESPONSE.validate_python(reply.original)
        text, calls = text or response.text or "", calls or response.tool_calls
        if _is_from(response, connection) and ((response.text or "").strip() or response.tool_calls):
            parts = [it for it in response.parts if not _is_blank(it)]
            return replace(response, parts=parts)
    said = [ai.TextPart(text)] if text.strip() else [] if calls else [ai.TextPart(wording.NO_REPLY)]
    return ai.ModelResponse([*said, *calls])


def _is_from(response: ai.ModelResponse, connection: Connection) -> bool:
    """Two providers may speak one API. A reply that release 0.1.0 has stored names only that."""
    name = connection.endpoint.provider_name
    if response.metadata:
        return bool(response.metadata["provider"] == name)
    return response.provider_name in (connection.model.system, name)


def _is_blank(part: ai.ModelResponsePart) -> bool:
    """Anthropic and Bedrock refuse a text that is only white space. Gemini may keep a signature in one."""
    return isinstance(part, ai.TextPart) and not (part.content.strip() or part.provider_details)


def _user_parts(run: list[Message], prompt: FullPrompt, *, is_needed: bool) -> list[ai.UserPromptPart]:
    """The messages between two replies, but for tools' results, as one. Many servers refuse two in a row."""
    texts = [message.text for message in run if message.role != "tool" and message.text]
    images = [prompt.images[ref] for message in run for ref in message.images]
    files = [ai.BinaryContent(image.content, media_type=image.media_type) for image in images]
    files += [
        ai.BinaryContent(prompt.pdfs[it.reference.stored], media_type=PDF)
        for message in run
        for it in message.documents
    ]
    text = [join_texts(texts)] if texts or is_needed else []
    return [ai.UserPromptPart([*text, *files])] if files else list(map(ai.UserPromptPart, text))

"""Turns a request of OpenAI's Chat Completions API into a task, and a repeat of it into the same task."""

import base64
import binascii
import re
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel, Field

from retinue.client import Client, TaskHandle
from retinue.client.core import ServedName
from retinue.client.errors import validating
from retinue.console import service, task_ids
from retinue.console.access import Caller
from retinue.console.protocols.repeats import EqualRequests, Repeats
from retinue.schemas.envelope import EarlierMessage, Envelope
from retinue.schemas.errors import Conflict, NotFound, RetinueError
from retinue.schemas.stream import in_place_of_an_answer
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.values import exact_json
from retinue.schemas.values.value import as_text, canonical, digest, encode_given

NOT_ACTED_ON = "I have not acted on your new message yet, so please send it again later."

_IDENTIFYING = {"messages", "user", "safety_identifier", "prompt_cache_key", "metadata"}
_REFERENCE = re.compile(r"\(Reference: (\S{1,200})\)\s*\Z")
_MOST_REFERENCES = 8
_DATA_URL = re.compile(r"data:[^,]*;base64,(.*)", re.DOTALL)


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[Any] | None = None


class ChatRequest(BaseModel):
    """The team file sets the model's settings, so further keys such as `temperature` have no effect."""

    model: str
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None
    n: int | None = 1
    functions: list[Any] | None = None
    tools: list[Any] | None = None
    response_format: dict[str, Any] | None = None

    def refuse_what_a_team_cannot_do(self) -> None:
        if (
            self.tools
            or self.functions
            or any(it.tool_calls or it.role in ("tool", "function") for it in self.messages)
        ):
            raise RetinueError(
                "a team calls only its own tools; leave out `tools`, tool calls and their results"
            )
        if self.n not in (None, 1):
            raise RetinueError("a task gives one answer; leave out `n`")
        if (self.response_format or {}).get("type", "text") != "text":
            raise RetinueError(
                "the team's own `output_schema` shapes its answer; leave out `response_format`"
            )
        if (
            next((it.role for it in reversed(self.messages) if it.role in ("user", "assistant")), "")
            != "user"
        ):
            raise RetinueError("the last message has to be the user's")


def waiting_reply(text: str, task_id: str) -> str:
    """The caller sends this back with its next message, and the reference then leads to the outcome."""
    return f"{text} (Reference: {task_id})"


def outcome_text(envelope: Envelope) -> str:
    return in_place_of_an_answer(envelope) or as_text(envelope.data)


class ChatTasks:
    def __init__(self, client: Client, caller: Caller, tenant: str, request: ChatRequest) -> None:
        self._client, self._caller, self._tenant, self._request = client, caller, tenant, request
        self.still_waiting: TaskHandle | None = None
        """An earlier task of this chat that has not ended. The new message then starts nothing."""

    async def start(self, key: str | None, retries: str | None) -> TaskHandle:
        """`retries` is the count of retries that OpenAI's SDKs send, or None from another client."""
        request, client, name = self._request, self._client, self._caller.name
        with validating():
            content = digest(self._tenant, encode_given(request.model_dump(include=_IDENTIFYING)).decode())
        definition = await service.working(client, request.model)
        last = max(place for place, message in enumerate(request.messages) if message.role == "user")
        history = await self._history([*request.messages[:last], *request.messages[last + 1 :]])
        if self.still_waiting is not None:
            return self.still_waiting
        if not (said := await self._content_of(request.messages[last])):
            raise RetinueError("the last message is empty")
        await service.check_input(definition, input := _typed(said, definition))
        options: dict[str, Any] = {"tenant": self._tenant, "history": history, "stream": bool(request.stream)}
        if key:
            id = task_ids.make(name, "openai", request.model, self._tenant, key)
            task = await client.start(ServedName(request.model), input, id=id, **options)
            if task.attached and canonical(await task.input()) != canonical(input):
                raise Conflict(f"this key has started `{task.id}`, with another message")
            return task
        repeats: Repeats = "never" if retries == "0" else "always"
        if retries is None:
            repeats = "wrote" if definition is None or definition.can_write else "never"
        return await EqualRequests(client, name, "openai", request.model, content).start(
            repeats, input, **options
        )

    async def _history(self, messages: list[ChatMessage]) -> list[EarlierMessage]:
        history, references, is_last_reply = [], 0, True
        for message in reversed(messages):
            text = as_text(await self._content_of(message))
            if message.role == "assistant" and (found := _REFERENCE.search(text)):
                references += 1
                outcome = await self._outcome_of(found[1]) if references <= _MOST_REFERENCES else None
                # Such a reply is to a later message than the task's own, and has to go on saying so.
                if outcome and NOT_ACTED_ON not in text:
                    text = (
                        f"[The user has not seen this reply, since it had to wait.] {outcome}"
                        if is_last_reply
                        else outcome
                    )
            elif message.role == "assistant":
                is_last_reply = False
            role: Any = message.role if message.role in ("user", "assistant") else "application"
            history += [EarlierMessage(role=role, text=text)] if text.strip() else []
        return history[::-1]

    async def _outcome_of(self, id: str) -> str | None:
        """What became of a task that an earlier reply left waiting."""
        try:
            task = await service.own_task(self._client, self._caller, id, "openai", self._tenant)
        except NotFound:
            return None
        if task.status in ("running", "waiting"):
            self.still_waiting = await self._client.task(id)
        return None if task.result is None else outcome_text(task.result)

    async def _content_of(self, message: ChatMessage) -> Any:
        """Text, or with images and files a mapping that refers to them."""
        if not isinstance(message.content, list):
            return message.content or ""
        texts, files = [], []
        for part in message.content:
            match part:
                case {"type": "text", "text": str() as text} | {"type": "refusal", "refusal": str() as text}:
                    texts.append(text)
                case {"type": "image_url", "image_url": {"url": str() as url}}:
                    files.append(await self._client.put_image(_bytes_in(url)))
                case {"type": "file", "file": {"file_data": str() as url}}:
                    files.append(await self._client.put_document(_bytes_in(url)))
                case _:
                    raise RetinueError(
                        "a part of a message has to be `text`, `image_url`, or `file` with its data"
                    )
        return {"text": "\n".join(texts), "files": files} if files else "\n".join(texts)


def _bytes_in(url: str) -> bytes:
    with suppress(binascii.Error, ValueError):
        if found := _DATA_URL.fullmatch(url):
            return base64.b64decode(found[1])
    raise RetinueError("an image or a file has to be a `data:` URL in base64; Retinue fetches no URL")


def _typed(content: Any, definition: Definition | None) -> Any:
    """A team that takes something other than text gets the message as JSON."""
    kind = definition.team.input_json_schema.get("type", "string") if definition else "string"
    if kind == "string" or not isinstance(content, str):
        return content
    try:
        return exact_json.loads_strictly(content)
    except ValueError as error:
        raise RetinueError(
            f"this team's input is not text, so the message has to be JSON ({error})"
        ) from None

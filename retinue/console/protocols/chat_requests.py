"""Turns a request of OpenAI's Chat Completions API into a task, and a repeat of it into the same task."""

import base64
import binascii
import re
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal

from pydantic import BaseModel, Field

from retinue import clock
from retinue.client import Client, TaskHandle
from retinue.client.core import ServedName
from retinue.console import service, task_ids
from retinue.console.access import Caller
from retinue.schemas import exact_json
from retinue.schemas.envelope import EarlierMessage, Envelope
from retinue.schemas.errors import Conflict, NotFound, RetinueError
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.value import as_text, canonical, digest

_REPEATS_WITHIN = timedelta(minutes=10)
_REFERENCE = re.compile(r"\(Reference: (\S{1,200})\)\s*\Z")
_MOST_REFERENCES = 8
_DATA_URL = re.compile(r"data:[^,]*;base64,(.*)", re.DOTALL)
_WROTE = "SELECT 1 FROM events WHERE kind = 'tool_started' AND trace_id = {id:String} LIMIT 1"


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
    n: int | None = 1
    tools: list[Any] | None = None
    response_format: dict[str, Any] | None = None

    def refuse_what_a_team_cannot_do(self) -> None:
        if self.tools or any(it.tool_calls or it.role in ("tool", "function") for it in self.messages):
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
    if envelope.status == "success":
        return as_text(envelope.data)
    if envelope.status == "rejected":
        return "A colleague did not approve this, so I have not gone on with it."
    return f"I could not finish this: the task {'was cancelled' if envelope.status == 'cancelled' else 'failed'}."


class ChatTasks:
    def __init__(self, client: Client, caller: Caller, tenant: str, request: ChatRequest) -> None:
        self._client, self._caller, self._tenant, self._request = client, caller, tenant, request
        self.still_waiting: TaskHandle | None = None
        """An earlier task of this chat that has not ended. The new message then starts nothing."""

    async def start(self, key: str | None, *, is_a_retry: bool) -> TaskHandle:
        request, client = self._request, self._client
        definition = await service.served(client, request.model)
        last = max(place for place, message in enumerate(request.messages) if message.role == "user")
        history = await self._history([*request.messages[:last], *request.messages[last + 1 :]])
        if self.still_waiting is not None:
            return self.still_waiting
        input = _typed(await self._content_of(request.messages[last]), definition)
        await service.check_input(definition, input)
        content = [self._tenant, request.user, [message.model_dump() for message in request.messages]]
        options: dict[str, Any] = {"tenant": self._tenant, "history": history, "stream": bool(request.stream)}
        # Two such requests of a team that only reads are two samples, and not one retried.
        is_apart = not (key or is_a_retry or definition is None or definition.can_write)
        while True:
            id = (
                self._id(self._tenant, key)
                if key
                else await self._id_for(digest(content), is_a_retry, is_apart)
            )
            task = await client.start(ServedName(request.model), input, id=id, **options)
            if task.attached and key and canonical(await task.input()) != canonical(input):
                raise Conflict(f"this key has started `{task.id}`, with another message")
            if not (task.attached and is_apart):
                return task

    async def _id_for(self, content: str, is_a_retry: bool, is_apart: bool) -> str:
        """Equal requests are numbered within each day. A repeat gets the id of the newest, and any other the next."""
        today = clock.now().date()
        days = [str(today), str(today - timedelta(days=1))]
        count = await self._count(content, days[0])
        day, number = (
            (days[0], count) if count or is_apart else (days[1], await self._count(content, days[1]))
        )
        if (
            number
            and not is_apart
            and await self._is_repeated_by_this(self._id(content, day, number), is_a_retry)
        ):
            return self._id(content, day, number)
        return self._id(content, days[0], count + 1)

    async def _count(self, content: str, day: str) -> int:
        """How many tasks an equal request has started on a day, by a binary search."""
        low, high = 0, 1
        while await self._client.has_task(self._id(content, day, high)):
            low, high = high, 2 * high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (
                (middle, high)
                if await self._client.has_task(self._id(content, day, middle))
                else (low, middle)
            )
        return low

    async def _is_repeated_by_this(self, id: str, is_a_retry: bool) -> bool:
        if (ended_at := await (await self._client.task(id)).ended_at()) is None:
            return True
        if clock.now() - ended_at > _REPEATS_WITHIN:
            return False
        with suppress(RetinueError):
            return is_a_retry or bool(await self._client.sql(_WROTE, {"id": id}))
        return True

    def _id(self, *key: Any) -> str:
        return task_ids.make(self._caller.name, "openai", self._request.model, *key)

    async def _history(self, messages: list[ChatMessage]) -> list[EarlierMessage]:
        history, references = [], 0
        for message in reversed(messages):
            text = as_text(await self._content_of(message))
            if (
                message.role == "assistant"
                and references < _MOST_REFERENCES
                and (found := _REFERENCE.search(text))
            ):
                text, references = await self._outcome_of(found[1]) or text, references + 1
            role: Any = message.role if message.role in ("user", "assistant") else "application"
            history += [EarlierMessage(role=role, text=text)] if text.strip() else []
        return history[::-1]

    async def _outcome_of(self, id: str) -> str | None:
        """What became of a task that an earlier reply left waiting."""
        if not task_ids.is_of(self._caller.name, id, "openai"):
            return None
        try:
            task = await service.task(self._client, self._caller, id)
        except NotFound:
            return None
        if task.tenant != self._tenant:
            return None
        if task.result is None:
            if task.status in ("running", "waiting"):
                self.still_waiting = await self._client.task(id)
            return None
        return f"[The user has not seen this reply yet, since it had to wait.] {outcome_text(task.result)}"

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

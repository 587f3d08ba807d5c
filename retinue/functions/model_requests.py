"""Reads a request that a function has written with an SDK, bounds its tokens, and packs it for the workflow."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast, get_args

import orjson
from cachetools import LRUCache

from retinue.functions.wire import CAP_KEYS, HEADERS_KEY, messages_key, readable
from retinue.schemas.errors import Failure, clip
from retinue.schemas.limits import INLINE_BYTES, KIB, VALUE_BYTES, in_units
from retinue.schemas.payloads.functions import AskModel, Body, LoggedPrompt, Operation, Outcome
from retinue.schemas.payloads.transcript import IMAGE_TOKENS, MESSAGE_TOKENS
from retinue.schemas.values.value import Value, digest, encode

_HEADERS = ("anthropic-beta", "anthropic-version")
_WORTH_STORING_BYTES = 8 * KIB
_LOGGED_BYTES = 256 * KIB
_THREADS = 32

_KEPT_BY_THE_SERVER = "the budget could not count what the provider keeps; send the whole conversation"
_REFUSED_KEYS = {
    **dict.fromkeys(["previous_response_id", "conversation", "prompt", "container"], _KEPT_BY_THE_SERVER),
    **dict.fromkeys(["mcp_servers", "web_search_options"], "the provider would act outside the grants"),
    "background": "the reply would come outside the task",
}
# Any other key might make a request cost more than its tokens, or have the provider act.
_KNOWN_KEYS = {
    *("model", "messages", "input", "instructions", "system", "stream", "stream_options", "n", *CAP_KEYS),
    *("tools", "tool_choice", "parallel_tool_calls", "max_tool_calls", "functions", "function_call"),
    *("response_format", "text", "verbosity", "output_config", "output_format", "include", "truncation"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_sequences", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logprobs", "top_logprobs"),
    *(
        "reasoning",
        "reasoning_effort",
        "thinking",
        "enable_thinking",
        "thinking_budget",
        "chat_template_kwargs",
    ),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("metadata", "user", "safety_identifier", "store", "service_tier", "usage"),
}
_IMAGES = ("image", "image_url", "input_image")
_FILES = ("document", "file", "input_file")
# Anthropic defines these tools, and the caller runs them.
_OWN_TOOLS = ("function", "custom", "namespace", "bash_", "text_editor_", "computer_2", "memory_")


class Unsupported(Exception):
    """The request could get past the budget or the grants."""


@dataclass(frozen=True)
class WrittenRequest:
    operation: Operation
    settings: dict[str, Any]
    messages: list[Any]

    @classmethod
    def read(cls, method: str, path: str, headers: Mapping[str, str], content: bytes) -> "WrittenRequest":
        if method != "POST" or path not in get_args(Operation):
            raise Unsupported(
                f"a code step cannot send `{method} /{path}`, but only Chat Completions, Responses and "
                "Messages; put any other request in a tool"
            )
        if len(content) > VALUE_BYTES // 2:
            raise Unsupported(f"the request is over {in_units(VALUE_BYTES // 2)}, which is the limit")
        try:
            encode(body := orjson.loads(content))
        except (orjson.JSONDecodeError, Failure) as error:
            raise Unsupported(f"the request is not usable JSON: {error}") from None
        operation = cast(Operation, path)
        _refuse_the_unbounded(body)
        messages = body.pop(key) if isinstance(body.get(key := messages_key(operation)), list) else []
        kept = {name: headers[name] for name in _HEADERS if name in headers}
        return cls(operation, body | ({HEADERS_KEY: kept} if kept else {}), messages)

    @cached_property
    def parts(self) -> list[Any]:
        return [self.settings, *self.messages]

    @cached_property
    def digests(self) -> list[str]:
        return [digest(part)[:16] for part in self.parts]

    @property
    def content(self) -> Any:
        return ["model", self.operation, self.digests]

    @property
    def thread(self) -> str:
        """The same for the requests of one agent's loop, which differ only in their later messages."""
        has_prompt_first = any(
            isinstance(it, dict) and it.get("role") in ("system", "developer") for it in self.messages[:1]
        )
        return "".join(self.digests[: 3 if has_prompt_first else 2])

    @cached_property
    def readable(self) -> list[tuple[str, str]]:
        return readable(self.operation, self.settings, self.messages)


class ModelRequests:
    """Remembers each loop's last request, so that the next carries, stores and logs only what is new."""

    def __init__(
        self, seal: Callable[[Any], Awaitable[Value]], try_to_seal: Callable[[Any], Awaitable[Value | None]]
    ) -> None:
        self._seal, self._try_to_seal = seal, try_to_seal
        self._stored = LRUCache[str, tuple[Value, list[str]]](_THREADS)
        self._answered: dict[str, tuple[WrittenRequest, Outcome]] = {}

    def note_answered(self, request: WrittenRequest, outcome: Outcome) -> None:
        self._answered.pop(request.thread, None)
        self._answered[request.thread] = request, outcome
        for thread in list(self._answered)[:-_THREADS]:
            self._answered.pop(thread, None)

    async def prepare(self, request: WrittenRequest) -> AskModel:
        caps = [cap for key in CAP_KEYS if type(cap := request.settings.get(key)) is int and cap > 0]
        return AskModel(
            operation=request.operation,
            body=await self._pack(request),
            prompt=self._logged(request),
            most_input_tokens=self._most_tokens(request),
            named_model=clip(str(request.settings.get("model", "")), 200),
            max_tokens=min(caps, default=None),
        )

    async def _pack(self, request: WrittenRequest) -> Body:
        base, digests = self._stored.get(request.thread, (None, []))
        kept = _in_common(digests, request.digests)
        body = Body(base=base, kept=kept, parts=request.parts[kept:])
        if (size_bytes := len(encode(body.parts))) <= _WORTH_STORING_BYTES:
            return body
        # Only a request that is too large to travel inline waits out an outage of ClickHouse.
        store = self._try_to_seal if size_bytes <= INLINE_BYTES else self._seal
        if (stored := await store(body.model_dump())) is None:
            return body
        self._stored[request.thread] = stored, request.digests
        return Body(base=stored, kept=len(request.parts), parts=[])

    def _logged(self, request: WrittenRequest) -> LoggedPrompt:
        earlier, outcome = self._answered.get(request.thread, (None, None))
        kept = _in_common(earlier.readable, request.readable) if earlier else 0
        messages, room_bytes = [], _LOGGED_BYTES
        for role, text in request.readable[kept:]:
            messages.append((role, clip(text, max(min(INLINE_BYTES, room_bytes), 200))))
            room_bytes -= len(messages[-1][1].encode())
        return LoggedPrompt(extends=outcome.key if outcome and kept else "", kept=kept, messages=messages)

    def _most_tokens(self, request: WrittenRequest) -> int:
        """No tokeniser gives more than one token for each byte. What a server has counted is a closer bound."""
        most = _most_tokens_in(request.parts)
        earlier, outcome = self._answered.get(request.thread, (None, None))
        if earlier is None or outcome is None or outcome.tokens is None:
            return most
        new = request.parts[_in_common(earlier.digests, request.digests) :]
        counted = outcome.tokens + _most_tokens_in(new)
        # OpenAI adds the reasoning that it has stored, of which the request has only the id.
        has_reasoning = any(block.get("type") == "reasoning" for block in _blocks_in(request.messages))
        return counted if has_reasoning else min(most, counted)


async def unpack(body: Body, data_of: Callable[[Value], Awaitable[Any]]) -> list[Any]:
    """The parts of a request, with those of the stored requests that it builds on."""
    bodies = [body]
    while (base := bodies[-1].base) is not None:
        bodies.append(Body.model_validate(await data_of(base)))
    parts: list[Any] = []
    for earlier in reversed(bodies):
        parts[earlier.kept :] = earlier.parts
    return parts


def _in_common(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def _most_tokens_in(parts: list[Any]) -> int:
    images = [block for block in _blocks_in(parts) if block.get("type") in _IMAGES]
    image_bytes = sum(len(encode(image)) for image in images)
    return len(encode(parts)) - image_bytes + len(images) * IMAGE_TOKENS + len(parts) * MESSAGE_TOKENS


def _blocks_in(items: Any) -> Iterator[dict[str, Any]]:
    """The messages and the blocks of their content, at any depth."""
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict):
            yield item
            yield from _blocks_in(item.get("content"))
            yield from _blocks_in(item.get("output"))


def _refuse_the_unbounded(body: Any) -> None:
    if not isinstance(body, dict):
        raise Unsupported("the request is not a JSON object")
    for key, reason in _REFUSED_KEYS.items():
        if body.get(key) or body.get(key) == {}:
            raise Unsupported(f"a code step cannot send `{key}`, since {reason}")
    if unknown := [key for key, value in body.items() if value and key not in _KNOWN_KEYS]:
        raise Unsupported(
            f"a code step cannot send `{unknown[0]}`, since the budget cannot tell what that costs; "
            "if it is safe, put it in `llm.extra_body`"
        )
    if body.get("n") not in (None, 1):
        raise Unsupported(
            "a code step cannot send `n`, since the budget reserves one reply; ask again for each"
        )
    if body.get("service_tier") == "priority":
        raise Unsupported(
            "a code step cannot ask for the `priority` tier, which costs more than the budget reserves"
        )
    for tool in _blocks_in(body.get("tools")):
        if not str(kind := tool.get("type") or "custom").startswith(_OWN_TOOLS):
            raise Unsupported(
                f"a code step cannot offer `{kind}`, since the provider would run it outside the grants and "
                "the budget; grant a tool in its place"
            )
    for block in _blocks_in(body.get("messages") or body.get("input")):
        source = block.get("file") or block.get("source") or block
        is_by_reference = isinstance(source, dict) and any(
            source.get(it) for it in ("file_id", "file_url", "url")
        )
        if block.get("type") == "item_reference" or (block.get("type") in _FILES and is_by_reference):
            raise Unsupported(
                f"a code step cannot refer to a stored `{block['type']}`, since {_KEPT_BY_THE_SERVER}"
            )

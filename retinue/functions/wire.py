"""Reads the bodies of the three APIs that a function may use: Chat Completions, Responses and Messages."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import orjson

from retinue.schemas.payloads.calls import Usage
from retinue.schemas.payloads.functions import Operation
from retinue.schemas.payloads.transcript import RequestedCall
from retinue.schemas.values.value import as_text

CAP_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
HEADERS_KEY = "(headers)"
"""Where a request's settings keep those of its headers that are passed on."""


def messages_key(operation: Operation) -> str:
    return "input" if operation == "responses" else "messages"


def readable(operation: Operation, settings: dict[str, Any], messages: list[Any]) -> list[tuple[str, str]]:
    """A request's prompt as roles and texts, for the ledger."""
    system = settings.get("system") or settings.get("instructions")
    tools = settings.get("tools")
    turns = [("system", _text_of(system))] if system else []
    turns += [("tools", "\n".join(map(as_text, tools)))] if isinstance(tools, list) and tools else []
    turns += [("user", text)] if isinstance(text := settings.get(messages_key(operation)), str) else []
    return turns + [(_role_of(message), _text_of(message)) for message in messages]


def _role_of(message: Any) -> str:
    match message:
        case {"content": [{"type": "tool_result"}, *_]} | {"type": "function_call_output"}:
            return "tool"
        case {"role": "system" | "developer"}:
            return "system"
        case {"role": "user" | "tool" as role}:
            return str(role)
    return "assistant"


def _text_of(part: Any) -> str:
    match part:
        case None:
            return ""
        case list():
            return "\n".join(filter(None, map(_text_of, part)))
        case {"type": "tool_use", "name": name, "input": arguments} | {"name": name, "arguments": arguments}:
            return f"{name}({as_text(arguments)})"
        case {"function": call}:
            return _text_of(call)
        case {"type": "reasoning" | "thinking" | "redacted_thinking"}:
            return ""
        case {"text": str() as text}:
            return text
        case {"role": _} | {"content": _} | {"output": _}:
            return _text_of([part.get(key) for key in ("content", "output", "tool_calls")])
        case {"type": str() as kind}:
            return f"[{kind}]"
    return as_text(part)


@dataclass
class Response:
    """What the ledger and the budget need of a response."""

    text: str = ""
    calls: list[RequestedCall] = field(default_factory=list)
    finish: str | None = None
    """None if the response has not come to its end."""
    usage: Usage | None = None
    error: Any = None
    """An error that the server has sent under HTTP 200."""


def events_in(stream: str) -> list[tuple[str, Any]]:
    """Each server-sent event as it was sent, with its data."""
    events = []
    for event in filter(None, stream.replace("\r\n", "\n").split("\n\n")):
        data = "\n".join(line[5:] for line in event.split("\n") if line.startswith("data:")).strip()
        events.append((f"{event}\n\n", orjson.loads(data) if data.startswith("{") else {}))
    return events


def read_response(operation: Operation, body: str, *, is_stream: bool) -> Response:
    pieces = [data for _, data in events_in(body)] if is_stream else [orjson.loads(body)]
    read = {"chat/completions": _of_chat, "responses": _of_responses, "messages": _of_messages}[operation]
    response = read(pieces)
    errors = (it if it.get("type") == "error" else it.get("error") for it in pieces)
    response.error = response.error or next(filter(None, errors), None)
    return response


def _of_chat(pieces: list[Any]) -> Response:
    response, parts = Response(), list[Any]()
    for piece in pieces:
        for choice in piece.get("choices") or ():
            message = choice.get("message") or choice.get("delta") or {}
            response.text += _text_of(message.get("content"))
            response.finish = choice.get("finish_reason") or (
                "stop" if "message" in choice else response.finish
            )
            parts += [{"index": n} | call for n, call in enumerate(message.get("tool_calls") or ())]
        if usage := piece.get("usage"):
            given, written = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
            # Gemini and Grok bill their thoughts as output, and count them only in `total_tokens`.
            written = max(written, (usage.get("total_tokens") or 0) - given)
            response.usage = _usage(
                given,
                written,
                usage.get("prompt_tokens_details") or {"cached_tokens": usage.get("num_cached_tokens")},
                usage.get("completion_tokens_details"),
                billed_usd(usage),
            )
    response.calls = _joined(parts)
    return response


def _joined(parts: list[Any]) -> list[RequestedCall]:
    """Put calls together from their chunks. A server may give them all one index, and repeat a name in each chunk."""
    calls: list[dict[str, Any]] = []
    newest: dict[int | None, dict[str, Any]] = {}
    for part in parts:
        function, id, call = part.get("function") or {}, part.get("id"), newest.get(part["index"])
        name = as_text(function.get("name") or "")
        if call is None or (name and id and id != call["id"]):
            calls.append(call := {"id": id, "name": "", "arguments": ""})
            newest[part["index"]] = call
        call["name"] += "" if name == call["name"] else name
        call["arguments"] += as_text(function.get("arguments") or "")
    return [RequestedCall(id="", name=it["name"], arguments=it["arguments"]) for it in calls]


def _of_responses(pieces: list[Any]) -> Response:
    whole: Any = next(
        (it.get("response", it) for it in reversed(pieces) if "response" in it or "output" in it), {}
    )
    items, usage, status = (
        whole.get("output") or [],
        whole.get("usage") or {},
        whole.get("status", "completed"),
    )
    reason = (whole.get("incomplete_details") or {}).get("reason")
    return Response(
        text=_text_of([item for item in items if item.get("type") == "message"]),
        calls=[
            RequestedCall(id="", name=item["name"], arguments=item.get("arguments") or "")
            for item in items
            if item.get("type") == "function_call"
        ],
        finish=reason or status if whole and status in ("completed", "incomplete") else None,
        usage=_usage(
            usage.get("input_tokens"),
            usage.get("output_tokens"),
            usage.get("input_tokens_details"),
            usage.get("output_tokens_details"),
            billed_usd(usage),
        ),
        error=whole.get("error"),
    )


def _of_messages(pieces: list[Any]) -> Response:
    blocks: dict[int, dict[str, Any]] = {}
    counts: dict[str, Any] = {}
    finish = None
    for piece in pieces:
        message, delta = piece.get("message", piece), piece.get("delta") or {}
        blocks |= dict(enumerate(message.get("content") or ()))
        if "content_block" in piece:
            blocks[piece["index"]] = dict(piece["content_block"])
        for key in delta.keys() & {"text", "partial_json"}:
            blocks[piece["index"]][key] = blocks[piece["index"]].get(key, "") + delta[key]
        counts |= {key: count for key, count in (message.get("usage") or {}).items() if count}
        finish = delta.get("stop_reason") or message.get("stop_reason") or finish
    cached, stored = counts.get("cache_read_input_tokens", 0), counts.get("cache_creation_input_tokens", 0)
    return Response(
        text="".join(block["text"] for block in blocks.values() if block.get("type") == "text"),
        calls=[
            RequestedCall(
                id="", name=block["name"], arguments=block.get("partial_json") or as_text(block["input"])
            )
            for block in blocks.values()
            if block.get("type") == "tool_use"
        ],
        finish=finish,
        usage=_usage(
            counts.get("input_tokens", 0) + cached + stored,
            counts.get("output_tokens"),
            {"cached_tokens": cached, "cache_write_tokens": stored},
            None,
            None,
        ),
    )


def billed_usd(usage: dict[str, Any]) -> Decimal | None:
    """What a response's `usage` says that the request has cost, as OpenRouter writes it."""
    parts = [usage.get("cost")]
    if usage.get("is_byok"):
        # With the user's own key for the upstream provider, `cost` is only OpenRouter's fee.
        parts.append((usage.get("cost_details") or {}).get("upstream_inference_cost") or 0)
    if not all(type(part) in (int, float) for part in parts):
        return None
    return sum((Decimal(str(part)) for part in parts), Decimal(0))


def _usage(given: Any, written: Any, of_input: Any, of_output: Any, cost: Decimal | None) -> Usage | None:
    counts = {"input_tokens": given or 0, "output_tokens": written or 0}
    counts |= {key: (of_input or {}).get(key) or 0 for key in ("cached_tokens", "cache_write_tokens")}
    counts["reasoning_tokens"] = (of_output or {}).get("reasoning_tokens") or 0
    is_plausible = counts["input_tokens"] and all(
        type(it) is int and 0 <= it < 10**9 for it in counts.values()
    )
    return Usage(**counts, cost_usd=None if cost is None else float(cost)) if is_plausible else None

"""Writes a reply as OpenAI's chat API would, or as Anthropic's, and refuses what they refuse."""

import re
from typing import Any

import orjson

from retinue.testing.replies import Reply


def openai_body(reply: Reply, model: str, number: int) -> dict[str, Any]:
    assert reply.tokens is not None
    message: dict[str, Any] = {"role": "assistant", "content": reply.text or None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [
            {
                "id": f"call_{number}_{index}",
                "type": "function",
                "function": {"name": call.tool, "arguments": call.arguments},
            }
            for index, call in enumerate(reply.calls)
        ]
    ends = {
        "complete": "tool_calls" if reply.calls else "stop",
        "cut_off": "length",
        "declined": "content_filter",
    }
    usage = {
        "prompt_tokens": reply.tokens[0],
        "completion_tokens": reply.tokens[1],
        "total_tokens": sum(reply.tokens),
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": min(len(reply.reasoning) // 4, reply.tokens[1])},
    }
    return {
        "id": f"reply_{number}",
        "object": "chat.completion",
        "created": 1,
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": ends[reply.finish]}],
        "usage": usage if reply.reports_usage else None,
    }


def anthropic_body(reply: Reply, model: str, number: int) -> dict[str, Any]:
    assert reply.tokens is not None
    content: list[dict[str, Any]] = []
    if reply.reasoning:
        content.append({"type": "thinking", "thinking": reply.reasoning, "signature": f"signature_{number}"})
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    content += [
        {
            "type": "tool_use",
            "id": f"call_{number}_{index}",
            "name": call.tool,
            "input": orjson.loads(call.arguments),
        }
        for index, call in enumerate(reply.calls)
    ]
    ends = {
        "complete": "tool_use" if reply.calls else "end_turn",
        "cut_off": "max_tokens",
        "declined": "refusal",
    }
    usage = {
        "input_tokens": reply.tokens[0] - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "output_tokens": reply.tokens[1],
    }
    return {
        "id": f"reply_{number}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": ends[reply.finish],
        "usage": usage if reply.reports_usage else dict.fromkeys(usage, 0),
    }


def openai_stream(body: dict[str, Any]) -> tuple[bytes, bytes]:
    """A reply as server-sent events, in two parts. The first ends in the middle of its text."""
    [choice], head = body["choices"], body | {"object": "chat.completion.chunk", "usage": None}
    message = choice["message"]
    calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls", ()))]
    first, second = _halves(message["content"] or "")

    def chunk(delta: dict[str, Any], finish: str | None = None) -> bytes:
        return _event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    opening = chunk({"role": "assistant", "reasoning_content": message.get("reasoning_content")})
    ending = [
        chunk({"tool_calls": calls} if calls else {}, choice["finish_reason"]),
        _event(head | {"choices": [], "usage": body["usage"]}),
        b"data: [DONE]\n\n",
    ]
    before, after = (b"".join(chunk({"content": word}) for word in words) for words in (first, second))
    return opening + before, after + b"".join(ending)


def anthropic_stream(body: dict[str, Any]) -> tuple[bytes, bytes]:
    def event(kind: str, **fields: Any) -> bytes:
        return b"event: %s\n%s" % (kind.encode(), _event({"type": kind, **fields}))

    start: dict[str, Any] = body | {
        "content": [],
        "stop_reason": None,
        "usage": body["usage"] | {"output_tokens": 1},
    }
    events, middle = [event("message_start", message=start)], 1
    for index, block in enumerate(body["content"]):
        deltas = []
        if block["type"] == "text":
            first, second = _halves(block["text"])
            deltas = [{"type": "text_delta", "text": word} for word in [*first, *second]]
            block, middle = block | {"text": ""}, len(events) + 1 + len(first)
        elif block["type"] == "tool_use":
            deltas = [{"type": "input_json_delta", "partial_json": orjson.dumps(block["input"]).decode()}]
            block = block | {"input": {}}
        events.append(event("content_block_start", index=index, content_block=block))
        events += [event("content_block_delta", index=index, delta=delta) for delta in deltas]
        events.append(event("content_block_stop", index=index))
    events += [event("message_delta", delta={"stop_reason": body["stop_reason"]}, usage=body["usage"])]
    return b"".join(events[:middle]), b"".join([*events[middle:], event("message_stop")])


def _halves(text: str) -> tuple[list[str], list[str]]:
    words = re.findall(r"\s*\S+|\s+", text)
    return words[: (len(words) + 1) // 2], words[(len(words) + 1) // 2 :]


def _event(data: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % orjson.dumps(data)


def too_long(tokens: int, window: int, *, is_anthropic: bool) -> dict[str, Any]:
    if is_anthropic:
        message = f"prompt is too long: {tokens} tokens > {window} maximum"
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
    message = f"This model's maximum context length is {window} tokens, and you requested {tokens}."
    return {"error": {"message": message, "type": "invalid_request_error", "code": "context_length_exceeded"}}


def ordering_fault(messages: list[dict[str, Any]]) -> str | None:
    """What is wrong with the order of messages, if anything.

    Each tool call has to be followed at once by its result, and each result has to have its call.
    """
    awaited: list[str] = []
    for message in messages:
        blocks = message["content"] if isinstance(message.get("content"), list) else []
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        for id in [message["tool_call_id"]] if message["role"] == "tool" else results:
            if id not in awaited:
                return f"the result of `{id}` follows no such call"
            awaited.remove(id)
        if awaited and message["role"] != "tool":
            break
        calls = [
            *(message.get("tool_calls") or ()),
            *(block for block in blocks if block["type"] == "tool_use"),
        ]
        awaited += [call["id"] for call in calls]
    return f"the call `{awaited[0]}` has no result" if awaited else None

"""Writes a reply as OpenAI's chat API would, or as Anthropic's, and refuses what they refuse."""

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

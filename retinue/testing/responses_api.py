"""OpenAI's Responses API, which a code step's function may use. A test reads its requests as Chat Completions."""

from typing import Any

import orjson

from retinue.testing.replies import Reply


def as_chat_request(body: dict[str, Any]) -> dict[str, Any]:
    """The same request with `messages` and `max_tokens` added."""
    given = body.get("input") or []
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        match item:
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                if not messages or "tool_calls" not in messages[-1]:
                    messages.append({"role": "assistant", "tool_calls": []})
                messages[-1]["tool_calls"].append(
                    {"id": id, "function": {"name": name, "arguments": arguments}}
                )
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": output})
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
    return body | {"messages": messages, "max_tokens": body.get("max_output_tokens")}


def responses_body(reply: Reply, model: str, number: int) -> dict[str, Any]:
    assert reply.tokens is not None
    text = {"type": "output_text", "text": reply.text, "annotations": []}
    message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [text]}
    calls = [
        {
            "type": "function_call",
            "id": f"fc_{number}_{index}",
            "call_id": f"call_{number}_{index}",
            "name": call.tool,
            "arguments": call.arguments,
        }
        for index, call in enumerate(reply.calls)
    ]
    usage = {
        "input_tokens": reply.tokens[0],
        "output_tokens": reply.tokens[1],
        "total_tokens": sum(reply.tokens),
        "input_tokens_details": {"cached_tokens": reply.cached_tokens},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    reason = {"cut_off": "max_output_tokens", "declined": "content_filter"}.get(reply.finish)
    items: list[dict[str, Any]] = [message, *calls] if reply.text else [*calls]
    return {
        "id": f"reply_{number}",
        "object": "response",
        "created_at": 1,
        "model": model,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": [item | {"status": "completed"} for item in items],
        "usage": usage if reply.reports_usage else None,
    }


def responses_stream(body: dict[str, Any]) -> tuple[bytes, bytes]:
    """A reply as server-sent events, in two parts. The second has only the whole response."""
    begun: dict[str, Any] = body | {"status": "in_progress", "output": [], "usage": None}
    events: list[dict[str, Any]] = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(body["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            [part], place = item["content"], place | {"content_index": 0}
            empty = item | {"content": []}
            inner = [
                {"type": "response.content_part.added", "part": part | {"text": ""}},
                {"type": "response.output_text.delta", "delta": part["text"], "logprobs": []},
            ]
        else:
            empty = item | {"arguments": ""}
            inner = [{"type": "response.function_call_arguments.delta", "delta": item["arguments"]}]
        added, done = (
            {"type": "response.output_item.added", "item": empty},
            {"type": "response.output_item.done", "item": item},
        )
        events += [event | place for event in (added, *inner, done)]
    events.append({"type": f"response.{body['status']}", "response": body})
    written = [
        b"event: %s\ndata: %s\n\n"
        % (event["type"].encode(), orjson.dumps(event | {"sequence_number": number}))
        for number, event in enumerate(events)
    ]
    return b"".join(written[:-1]), written[-1]

"""Reads messages in OpenAI's format, and writes them in the one form that is counted and compared."""

from typing import Any

import orjson

Message = dict[str, Any]


def text_of(message: Message) -> str:
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or part.get("refusal") or "" for part in content)


def calls_of(message: Message) -> list[dict[str, Any]]:
    return message.get("tool_calls") or []


def canonical_message(message: Message) -> str:
    """Its role, text and calls. Clients differ in call ids, outer spaces and the spelling of JSON."""
    role = "system" if message["role"] == "developer" else message["role"]
    functions = [call["function"] for call in calls_of(message)]
    calls = [f"<call>{it['name']} {_compact(orjson.loads(it['arguments'] or '{}'))}\n" for it in functions]
    return f"<{role}>{text_of(message).strip()}\n{''.join(calls)}"


def canonical_tools(tools: list[dict[str, Any]]) -> str:
    return "".join(
        f"<tool>{it['name']} {it.get('description', '')} {_compact(it.get('parameters', {}))}\n"
        for it in (tool["function"] for tool in tools)
    )


def pairing_error(messages: list[Message]) -> str | None:
    """Why OpenAI would refuse these messages: each call needs one result, directly after its message."""
    awaited: list[str] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            if message.get("tool_call_id") not in awaited:
                return f"messages[{index}] is a tool message without its call"
            awaited.remove(message["tool_call_id"])
        elif awaited:
            break
        else:
            awaited = [call["id"] for call in calls_of(message)]
    return f"the call {awaited[0]} has no result" if awaited else None


def _compact(value: Any) -> str:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()

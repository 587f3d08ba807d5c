"""Reads what a raw body says, for each API, without any SDK."""

import json
from dataclasses import dataclass, field
from typing import Any

_CUT_OFF = ("length", "max_tokens", "MAX_TOKENS", "incomplete")
_DECLINED = ("content_filter", "refusal", "SAFETY", "blocked", "guardrail_intervened")


@dataclass
class Said:
    text: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)
    finish: str = "complete"
    usage: tuple[int, int, int, int] | None = None
    """Input with the cache, output with reasoning, tokens read from the cache, and tokens written to it."""
    cost_usd: float | None = None
    error: str = ""


def said_in(api: str, status: int, body: Any, is_stream: bool) -> Said:
    if is_stream:
        lines = [line[5:] for line in body.splitlines() if line.startswith("data:")]
        events = [json.loads(line) for line in lines if line.strip() != "[DONE]"]
    else:
        events = [json.loads(body) if isinstance(body, str) else body]
    if status != 200 or events[-1].get("error"):
        return _error(events[-1].get("error", events[-1]))
    return _READERS[api](events)


def _error(error: dict[str, Any]) -> Said:
    if (written := error.get("failed_generation")) is None:
        return Said(error=error.get("metadata", {}).get("raw") or error["message"])
    if not written.startswith("{"):
        return Said(text=written)
    return Said(calls=[(json.loads(written)["name"], json.loads(written)["arguments"])])


def _finish(reason: str | None) -> str:
    return "cut_off" if reason in _CUT_OFF else "declined" if reason in _DECLINED else "complete"


def _chat(events: list[Any]) -> Said:
    said, calls = Said(), dict[int, list[str]]()
    for choice in (choice for event in events for choice in event["choices"]):
        message = choice.get("message") or choice["delta"]
        content = message.get("content") or ""
        said.text += content if isinstance(content, str) else "".join(it.get("text", "") for it in content)
        for position, call in enumerate(message.get("tool_calls") or ()):
            parts = calls.setdefault(call["index"] if "delta" in choice else position, ["", ""])
            parts[0] += call["function"].get("name") or ""
            parts[1] += call["function"].get("arguments") or ""
        said.finish = _finish(choice["finish_reason"]) if choice.get("finish_reason") else said.finish
    said.calls = [(name, json.loads(arguments or "{}")) for name, arguments in calls.values()]
    usage = [event["usage"] for event in events if event.get("usage")][-1]
    details = usage.get("prompt_tokens_details") or {}
    cached = details.get("cached_tokens") or usage.get("num_cached_tokens") or 0
    output = usage["total_tokens"] - usage["prompt_tokens"]
    said.usage = usage["prompt_tokens"], output, cached, details.get("cache_write_tokens") or 0
    said.cost_usd = usage.get("cost")
    return said


def _responses(events: list[Any]) -> Said:
    response = events[-1].get("response", events[-1])
    output, usage = response["output"], response["usage"]
    details = usage.get("input_tokens_details") or {}
    cache = details.get("cached_tokens") or 0, details.get("cache_write_tokens") or 0
    return Said(
        text="".join(part["text"] for it in output if it["type"] == "message" for part in it["content"]),
        calls=[(it["name"], json.loads(it["arguments"])) for it in output if it["type"] == "function_call"],
        finish=_finish(response["status"]),
        usage=(usage["input_tokens"], usage["output_tokens"], *cache),
        cost_usd=usage.get("cost"),
    )


def _anthropic(events: list[Any]) -> Said:
    message = events[0].get("message", events[0])
    blocks, usage, reason = list(message["content"]), dict(message["usage"]), message["stop_reason"]
    for event in events:
        delta = event.get("delta", {})
        blocks += [event["content_block"]] if "content_block" in event else []
        for key in delta.keys() & {"text", "partial_json"}:
            blocks[-1][key] = blocks[-1].get(key, "") + delta[key]
        usage, reason = usage | event.get("usage", {}), delta.get("stop_reason", reason)
    cache = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
    calls = [it for it in blocks if it["type"] == "tool_use"]
    return Said(
        text="".join(it["text"] for it in blocks if it["type"] == "text"),
        calls=[(it["name"], it["input"] or json.loads(it.get("partial_json") or "{}")) for it in calls],
        finish=_finish(reason),
        usage=(usage["input_tokens"] + sum(cache), usage["output_tokens"], *cache),
    )


def _gemini(events: list[Any]) -> Said:
    if feedback := events[0].get("promptFeedback"):
        return Said(text=feedback["blockReasonMessage"], finish="declined")
    candidates = [it for event in events for it in event.get("candidates", ())]
    parts = [part for it in candidates for part in it.get("content", {}).get("parts", ())]
    usage = events[-1]["usageMetadata"]
    prompt = usage["promptTokenCount"]
    return Said(
        text="".join(it.get("text", "") for it in parts if not it.get("thought")),
        calls=[
            (it["functionCall"]["name"], it["functionCall"].get("args", {}))
            for it in parts
            if "functionCall" in it
        ],
        finish=_finish(candidates[-1].get("finishReason")),
        usage=(prompt, usage["totalTokenCount"] - prompt, usage.get("cachedContentTokenCount", 0), 0),
    )


def _converse(events: list[Any]) -> Said:
    [body] = events
    blocks, usage = body["output"]["message"]["content"], body["usage"]
    cache = usage.get("cacheReadInputTokens", 0), usage.get("cacheWriteInputTokens", 0)
    return Said(
        text="".join(it.get("text", "") for it in blocks),
        calls=[(it["toolUse"]["name"], it["toolUse"]["input"]) for it in blocks if "toolUse" in it],
        finish=_finish(body["stopReason"]),
        usage=(usage["inputTokens"] + sum(cache), usage["outputTokens"], *cache),
    )


_READERS = {
    "chat": _chat,
    "responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "converse": _converse,
}

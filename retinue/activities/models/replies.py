"""Reads a model's response as the model meant it."""

import json
from contextlib import suppress
from typing import Any, Literal

from pydantic_ai import messages as ai

from retinue.activities.models.arguments import decoded
from retinue.activities.models.messages import RESPONSE
from retinue.endpoints import Endpoint
from retinue.schemas.payloads.calls import Fault, ModelReply, Usage
from retinue.schemas.payloads.transcript import RequestedCall, ToolOffer
from retinue.schemas.values.value import as_text

FINISHES: dict[str | None, Literal["cut_off", "declined"]] = {
    "length": "cut_off",
    "model_length": "cut_off",  # Mistral
    "content_filter": "declined",
    "sensitive": "declined",  # Zhipu
}
# The server broke off, and sent what it had under HTTP 200: OpenRouter, vLLM, DeepSeek and Zhipu.
BROKEN_OFF = ("error", "abort", "insufficient_system_resource", "network_error")


def reply_of(response: ai.ModelResponse, tools: list[ToolOffer], endpoint: Endpoint) -> ModelReply:
    details, usage = response.provider_details or {}, _usage_of(response, endpoint)
    given = details.get("finish_reason")
    if (finish := response.finish_reason or given) in BROKEN_OFF:
        return broken_off(given or finish, usage)
    # OpenAI's chat API sends the usage last, so that too shows that a stream has ended. The others send it early.
    is_chat = not endpoint.api.endswith(("-responses", "anthropic", "google", "google-cloud", "bedrock"))
    if endpoint.streams and not (given or (usage if is_chat else finish)):
        return broken_off("its stream ended early", None)
    text = "".join(part.content for part in response.parts if isinstance(part, ai.TextPart))
    parameters = {tool.name: tool.parameters for tool in tools}
    calls = [
        RequestedCall(
            id=part.tool_call_id,
            name=part.tool_name,
            arguments=decoded(as_text(part.args or ""), parameters.get(part.tool_name, {})),
        )
        for part in response.tool_calls
    ]
    message = RESPONSE.dump_python(response, mode="json", include={"parts", "model_name", "provider_name"})
    return ModelReply(
        message=message | {"metadata": {"provider": endpoint.provider_name}},
        text=text or str(details.get("refusal") or details.get("block_reason_message") or ""),
        calls=calls,
        finish=FINISHES.get(finish, "complete"),
        usage=usage,
    )


def refused_generation(error: Exception) -> ai.ModelResponse | None:
    """What the model wrote, if the server has refused that and not the request, as Groq does.

    The engine then checks it like any reply, and tells the model what was wrong.
    """
    match getattr(error, "body", None):
        case {"code": "tool_use_failed", "failed_generation": str() as text, "message": str() as message}:
            if calls := _calls_in(text):
                return ai.ModelResponse(calls, provider_details={"finish_reason": "tool_calls"})
            if "did not call a tool" in message:
                return ai.ModelResponse([ai.TextPart(text)], provider_details={"finish_reason": "stop"})
        case {"code": "json_validate_failed", "failed_generation": str() as text}:
            return ai.ModelResponse([ai.TextPart(text)], provider_details={"finish_reason": "stop"})
    return None


def _calls_in(text: str) -> list[ai.ToolCallPart]:
    with suppress(ValueError, RecursionError, TypeError, KeyError):
        written: Any = json.loads(text)
        listed = written if isinstance(written, list) else [written]
        return [ai.ToolCallPart(str(it["name"]), json.dumps(it["arguments"])) for it in listed]
    return []


def broken_off(why: str, usage: Usage | None) -> ModelReply:
    fault = Fault(kind="transient", message=f"the server broke off ({why})", may_have_acted=True)
    return ModelReply(fault=fault, usage=usage)


def _usage_of(response: ai.ModelResponse, endpoint: Endpoint) -> Usage | None:
    reported = response.usage
    counts = {
        "input_tokens": reported.input_tokens,
        "output_tokens": reported.output_tokens,
        "cached_tokens": reported.cache_read_tokens or reported.details.get("num_cached_tokens", 0),
        "cache_write_tokens": reported.cache_write_tokens,
        "reasoning_tokens": reported.output_reasoning_tokens or reported.details.get("reasoning_tokens", 0),
    }
    is_plausible = reported.input_tokens > 0 and all(0 <= count < 10**9 for count in counts.values())
    if reported.unmeasured_requests or not is_plausible:
        return None
    billed = reported.cost if endpoint.vendor == "openrouter" else None
    return Usage(**counts, cost_usd=None if billed is None else float(billed))

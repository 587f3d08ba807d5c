"""Translates between Retinue's requests and replies and Pydantic AI's."""

from itertools import groupby
from typing import Any, Literal

from pydantic import TypeAdapter
from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from retinue.activities.models.endpoints import Endpoint
from retinue.activities.models.prompts import FullPrompt
from retinue.schemas.payloads.calls import Fault, ModelCall, ModelReply, ModelRequest, Usage
from retinue.schemas.payloads.transcript import Message, RequestedCall, ToolOffer
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.value import as_text
from retinue.transcripts import wording

AGENT_HEADER = "X-Retinue-Agent"
REQUEST_HEADER = "X-Retinue-Request"
# With these two, a scripted model can tell the step's input from earlier rounds, and a summary from a turn.
EARLIER_REPLIES_HEADER = "X-Retinue-Earlier-Replies"
PURPOSE_HEADER = "X-Retinue-Purpose"

_RESPONSE = TypeAdapter(ai.ModelResponse)
_FINISHES: dict[str | None, Literal["cut_off", "declined"]] = {
    "length": "cut_off",
    "model_length": "cut_off",  # Mistral
    "content_filter": "declined",
    "sensitive": "declined",  # Zhipu
}
# The server broke off, and sent what it had under HTTP 200: OpenRouter, vLLM, DeepSeek and Zhipu.
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource", "network_error")
# Later versions of Anthropic's API take no `temperature` or `top_p`, so Pydantic AI would drop them.
_SAMPLING_VERSION = {"anthropic-version": "2023-06-01"}


def join_texts(texts: list[str]) -> str:
    """Join texts into one message. Some providers refuse an empty one."""
    return "\n\n".join(filter(str.strip, texts)) or "Begin."


def messages_of(prompt: FullPrompt) -> list[ai.ModelMessage]:
    messages: list[ai.ModelMessage] = []
    for is_reply, run in groupby(prompt.messages, lambda message: message.role == "assistant"):
        together = list(run)
        messages += map(_response_of, together) if is_reply else [_request_of(together, prompt)]
    opening: Any = messages[0].parts
    return [ai.ModelRequest([ai.SystemPromptPart(prompt.head.instructions), *opening]), *messages[1:]]


def _response_of(reply: Message) -> ai.ModelResponse:
    """Convert a reply.

    An empty one gets a placeholder, or it would be dropped and leave two user messages in a row.
    """
    if reply.original is not None:
        response = _RESPONSE.validate_python(reply.original)
        if response.text or response.tool_calls:
            return response
    text = [ai.TextPart(reply.text or wording.NO_REPLY)] if reply.text or not reply.calls else []
    return ai.ModelResponse(
        [*text, *(ai.ToolCallPart(call.name, call.arguments, call.id) for call in reply.calls)]
    )


def _request_of(run: list[Message], prompt: FullPrompt) -> ai.ModelRequest:
    """Convert the messages between two replies to tool results and one user message.

    Many servers refuse two user messages in a row.
    """
    results = [
        ai.ToolReturnPart(message.tool, message.text, message.call_id)
        for message in run
        if message.role == "tool"
    ]
    texts = [message.text for message in run if message.role != "tool" and message.text]
    images = [prompt.images[ref] for message in run for ref in message.images]
    pictures = [ai.BinaryContent(image.content, media_type=image.media_type) for image in images]
    user_text = [join_texts(texts)] if texts or not results else []
    if pictures:
        return ai.ModelRequest([*results, ai.UserPromptPart([*user_text, *pictures])])
    return ai.ModelRequest([*results, *map(ai.UserPromptPart, user_text)])


def parameters_of(request: ModelCall, offers: list[ToolOffer], endpoint: Endpoint) -> ModelRequestParameters:
    if offers:
        # Never with `response_format`: given both, vLLM and others call no tool.
        tools = [
            ToolDefinition(
                name=tool.name,
                description=tool.description,
                parameters_json_schema=tool.parameters,
                strict=False,
            )
            for tool in offers
        ]
        return ModelRequestParameters(function_tools=tools)
    schema = request.output_schema
    if schema is None or not endpoint.obeys_schema:
        return ModelRequestParameters()
    # OpenAI takes only an object at the top.
    usable = schema.get("type") == "object" or ("anyOf" in schema and endpoint.api in ("ollama", "vllm"))
    return constrained_to(schema) if usable else ModelRequestParameters()


def constrained_to(schema: JsonSchema) -> ModelRequestParameters:
    return ModelRequestParameters(
        output_mode="native", output_object=OutputObjectDefinition(schema, name="answer")
    )


def settings_of(request: ModelCall, prompt: FullPrompt, endpoint: Endpoint) -> Any:
    model = request.model
    settings = model.model_dump(
        include={"max_tokens", "temperature", "top_p", "seed", "extra_body"}, exclude_none=True
    )
    if endpoint.api == "minimax" and model.temperature is not None:
        settings["temperature"] = min(max(model.temperature, 0.01), 1)
    headers = {
        AGENT_HEADER: request.agent.encode("unicode_escape").decode(),
        REQUEST_HEADER: request.request_id,
    }
    if prompt.earlier_replies:
        headers[EARLIER_REPLIES_HEADER] = str(prompt.earlier_replies)
    if isinstance(request, ModelRequest) and request.compaction:
        headers[PURPOSE_HEADER] = "summary"
    elif isinstance(request, ModelRequest) and model.prompt_cache:
        # Writing to a cache costs more than plain input, so messages that nothing will follow stay out of it.
        settings["cache"] = {"messages": request.will_continue}
    if endpoint.api == "anthropic" and settings.keys() & {"temperature", "top_p"}:
        headers |= _SAMPLING_VERSION
    # The activity's own timeout comes first. Without any, Anthropic's SDK refuses a large `max_tokens`.
    return settings | {"timeout": request.timeout + 5, "extra_headers": headers}


def reply_of(response: ai.ModelResponse) -> ModelReply:
    details = response.provider_details or {}
    if (finish := response.finish_reason or details.get("finish_reason")) in _BROKEN_OFF:
        fault = Fault(kind="transient", message=f"the server broke off ({finish})", may_have_acted=True)
        return ModelReply(fault=fault, usage=_usage_of(response))
    text = "".join(part.content for part in response.parts if isinstance(part, ai.TextPart))
    calls = [
        RequestedCall(id=part.tool_call_id, name=part.tool_name, arguments=as_text(part.args or ""))
        for part in response.tool_calls
    ]
    message = _RESPONSE.dump_python(response, mode="json", include={"parts", "model_name", "provider_name"})
    return ModelReply(
        message=message,
        text=text or str(details.get("refusal") or ""),
        calls=calls,
        finish=_FINISHES.get(finish, "complete"),
        usage=_usage_of(response),
    )


def _usage_of(response: ai.ModelResponse) -> Usage | None:
    reported = response.usage
    usage = Usage(
        input_tokens=reported.input_tokens,
        output_tokens=reported.output_tokens,
        cached_tokens=reported.cache_read_tokens,
        cache_write_tokens=reported.cache_write_tokens,
        reasoning_tokens=reported.output_reasoning_tokens or reported.details.get("reasoning_tokens", 0),
    )
    plausible = usage.input_tokens > 0 and all(0 <= count < 10**9 for _, count in usage)
    return usage if plausible and not reported.unmeasured_requests else None

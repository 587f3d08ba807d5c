"""The settings of one request, in the form that its server takes."""

import re
from copy import deepcopy
from itertools import product
from typing import Any, get_args

from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP
from pydantic_ai.tools import ToolDefinition

from retinue.activities.models.connections import Connection
from retinue.activities.models.prompts import FullPrompt
from retinue.endpoints import Endpoint
from retinue.schemas.payloads.calls import ModelCall, ModelRequest
from retinue.schemas.payloads.transcript import ToolOffer
from retinue.schemas.team_file.definition import Model
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.llm import Effort
from retinue.teams.validation import subschemas

AGENT_HEADER = "X-Retinue-Agent"
REQUEST_HEADER = "X-Retinue-Request"
# With these two, a scripted model can tell the step's input from earlier rounds, and a summary from a turn.
EARLIER_REPLIES_HEADER = "X-Retinue-Earlier-Replies"
PURPOSE_HEADER = "X-Retinue-Purpose"

# Later versions of Anthropic's API take no `temperature` or `top_p`, so Pydantic AI would drop them.
_SAMPLING_VERSION = {"anthropic-version": "2023-06-01"}

# llama.cpp, inside Ollama, refuses a grammar that repeats anything this often.
_GRAMMAR_REPETITIONS = 2000

# Where reasoning has a budget in tokens, it gets this share of the reply's cap.
_MOST_FOR_REASONING = 0.75
_SHARES: dict[Effort | None, float] = {"minimal": 0.1, "low": 0.25, "medium": 0.5, None: 0.5}
# By DashScope's reference, these models take `max_completion_tokens`. The others ignore it.
_DASHSCOPE_ONE_CAP = re.compile(
    r"qwen(3\.[5-9]-(plus|flash)|3\.[7-9]-max|[4-9])|kimi-k(2\.[5-9]|[3-9])|glm-[5-9]|deepseek-(v[3-9]|r1)"
)
_DASHSCOPE_THINKS_UNASKED = re.compile(r"thinking|qwq|qvq|qwen3\.\d|qwen3-[\d.]+b(?!.*instruct)|glm|minimax")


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
    return constrained_to(schema, endpoint) if usable else ModelRequestParameters()


def constrained_to(schema: JsonSchema, endpoint: Endpoint) -> ModelRequestParameters:
    if endpoint.api == "ollama":
        schema = _without_large_bounds(schema)
    return ModelRequestParameters(
        output_mode="native", output_object=OutputObjectDefinition(schema, name="answer")
    )


def _without_large_bounds(schema: JsonSchema) -> JsonSchema:
    """Ollama crashes on a length that its grammar cannot repeat. The reply is still checked against the bound."""
    schema = deepcopy(schema)
    for part, keyword in product(subschemas(schema), ("minLength", "maxLength", "minItems", "maxItems")):
        if part.get(keyword, 0) >= _GRAMMAR_REPETITIONS:
            del part[keyword]
    return schema


def headers_of(request: ModelCall) -> dict[str, str]:
    return {AGENT_HEADER: request.agent.encode("unicode_escape").decode(), REQUEST_HEADER: request.request_id}


def settings_of(request: ModelCall, prompt: FullPrompt, connection: Connection) -> Any:
    model, endpoint = request.model, connection.endpoint
    settings = model.model_dump(
        include={"max_tokens", "temperature", "top_p", "seed", "extra_body"}, exclude_none=True
    )
    if model.reasoning is not None:
        settings["thinking"] = model.reasoning != "none" and _effort_within_cap(model, connection)
    _adjust_for_vendor(settings, model, connection)
    headers = headers_of(request)
    if prompt.earlier_replies:
        headers[EARLIER_REPLIES_HEADER] = str(prompt.earlier_replies)
    if isinstance(request, ModelRequest) and request.compaction:
        headers[PURPOSE_HEADER] = "summary"
    elif isinstance(request, ModelRequest) and model.prompt_cache:
        # Writing to a cache costs more than plain input, so messages that nothing will follow stay out of it.
        settings["cache"] = {"messages": request.will_continue}
    if endpoint.api == "anthropic" and settings.keys() & {"temperature", "top_p"}:
        headers |= _SAMPLING_VERSION
    if endpoint.api.endswith("-responses"):
        settings["openai_store"] = False
    if endpoint.api != "bedrock":
        # The activity's own timeout comes first. Without any, Anthropic's SDK refuses a large `max_tokens`.
        settings["timeout"] = request.timeout + 5
    return settings | {"extra_headers": headers}


def _effort_within_cap(model: Model, connection: Connection) -> Effort | None:
    """An older Claude has a budget for each effort, and refuses one that does not fit under `max_tokens`."""
    is_claude = connection.endpoint.api == "anthropic" or "anthropic." in connection.family
    if not is_claude or connection.model.profile.get("anthropic_supports_adaptive_thinking"):
        return model.reasoning
    efforts, most = get_args(Effort), (model.max_tokens or 0) * _MOST_FOR_REASONING
    up_to_asked = efforts[1 : efforts.index(model.reasoning) + 1]
    return next((it for it in reversed(up_to_asked) if ANTHROPIC_THINKING_BUDGET_MAP[it] <= most), "minimal")


def _adjust_for_vendor(settings: dict[str, Any], model: Model, connection: Connection) -> None:
    match connection.endpoint.vendor:
        case "minimax" if model.temperature is not None:
            settings["temperature"] = min(max(model.temperature, 0.01), 1)
        case "mistral" if model.seed is not None:
            settings["extra_body"] = {"random_seed": settings.pop("seed")} | (model.extra_body or {})
        case "openai" if "reasoning_effort" in (model.extra_body or {}):
            # Pydantic AI has to know it, or it would refuse tools even with `none`.
            settings["openai_reasoning_effort"] = settings["extra_body"]["reasoning_effort"]
        case "bedrock" if model.extra_body:
            settings["bedrock_additional_model_requests_fields"] = settings.pop("extra_body")
        case "google" | "google-cloud":
            settings.pop("extra_body", None)  # The connection adds it.
        case "alibaba" if connection.endpoint.api != "openai-responses":
            settings.pop("thinking", None)
            cap_for_dashscope(settings, model, connection.family)


def cap_for_dashscope(settings: dict[str, Any], model: Model, family: str) -> None:
    """There, `max_tokens` leaves thinking out. So send the cap that covers both, or divide it between them."""
    cap, body = settings["max_tokens"], dict(model.extra_body or {})
    if model.reasoning is not None:
        body.setdefault("enable_thinking", model.reasoning != "none")
    share = _SHARES.get(model.reasoning, _MOST_FOR_REASONING)
    budget = max(min(body.get("thinking_budget") or int(cap * share), int(cap * _MOST_FOR_REASONING)), 1)
    thinks = body.get("enable_thinking", bool(_DASHSCOPE_THINKS_UNASKED.search(family)))
    if thinks or "thinking_budget" in body:
        body["thinking_budget"] = budget
    if _DASHSCOPE_ONE_CAP.match(family):
        body["max_completion_tokens"] = settings.pop("max_tokens")
    elif thinks:
        settings["max_tokens"] = max(cap - budget, 1)
    settings["extra_body"] = body

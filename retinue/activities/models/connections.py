"""Connects to an endpoint with Pydantic AI's model for its API, and a profile of how that server differs."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic_ai import profiles
from pydantic_ai.models import Model as AiModel
from pydantic_ai.profiles.grok import grok_model_profile
from pydantic_ai.providers import infer_provider_class

from retinue.endpoints import Endpoint
from retinue.schemas.limits import MIB
from retinue.schemas.team_file.definition import Model

# Left to parse thoughts, Pydantic AI would cut up an answer that mentions the tags. With tags that never
# occur, the text reaches the workflow whole, and goes back to MiniMax whole, as MiniMax requires.
_NO_THINKING_TAGS = {"thinking_tags": ("<\0think>", "</\0think>")}

# Far above the limit on a reply, since JSON's escapes and repeated reasoning add to it.
_BODY_BYTES = 8 * MIB
# A stream frames each token in hundreds of bytes, which are not kept.
_STREAM_BYTES = 32 * MIB

# Pydantic AI reaches these three through SDKs of their own. They also speak OpenAI's API, which needs none.
_WITHOUT_THEIR_SDKS = ("groq", "mistral", "xai")
# A server that does not know `max_completion_tokens` ignores it, and the budget with it.
_KNOW_THEIR_CAP = ("openai", "azure", "openrouter", "cerebras")
_NEVER_REASONS = re.compile("(ft:|openai/)?(gpt-[34]|chatgpt)")


@dataclass(frozen=True)
class Connection:
    endpoint: Endpoint
    model: AiModel
    family: str
    """The name that says which model this is, in lower case. A deployment's own name may not."""
    close: Callable[[], Awaitable[None]]
    client: Any
    """The client of the provider's SDK."""


def connect(endpoint: Endpoint, model: Model) -> Connection:
    """No client retries, since the workflow decides on that."""
    limit_bytes = _STREAM_BYTES if endpoint.streams else _BODY_BYTES
    if endpoint.api == "bedrock":
        from retinue.activities.models.bedrock import connect_to_bedrock

        build = connect_to_bedrock
    elif endpoint.api.startswith("google"):
        build = _google
    else:
        build = _anthropic if endpoint.api == "anthropic" else _openai
    kind, provider, own_profile, close = build(endpoint, model, limit_bytes)
    known_as = model.base_model or endpoint.model
    profile = profiles.merge_profile(
        provider.model_profile(known_as) if model.base_model else None,
        {"supports_json_schema_output": True} if endpoint.obeys_schema else None,
        {"native_output_requires_schema_in_instructions": False},
        _reasoning_profile(endpoint, model, known_as),
        own_profile,
    )
    return Connection(
        endpoint,
        kind(endpoint.model, provider=provider, profile=profile),
        known_as.lower(),
        close,
        provider.client,
    )


def _reasoning_profile(endpoint: Endpoint, model: Model, known_as: str) -> Any:
    """For a model that it does not know, Pydantic AI would leave the effort out, or send any."""
    if model.reasoning is None or _NEVER_REASONS.match(known_as):
        return None
    vendor, reasons = endpoint.vendor, model.reasoning != "none"
    if vendor in ("anthropic", "bedrock", "google", "google-cloud"):
        return {"supports_thinking": True} if reasons else None
    profile: dict[str, Any] = {"supports_thinking": True}
    if reasons and vendor in ("openai", "azure"):
        profile["openai_supports_encrypted_reasoning_content"] = True
    efforts: Any = None
    if "gpt-oss" in known_as:
        efforts = {"low", "medium", "high"}
    elif vendor == "xai":
        efforts = (grok_model_profile(known_as) or {}).get("grok_reasoning_efforts")
    elif vendor == "mistral":
        efforts = {"none", "high"}
    return profile | ({"openai_reasoning_efforts": frozenset(efforts)} if efforts else {})


Parts = tuple[Any, Any, Any, Callable[[], Awaitable[None]]]
"""A class of model, its provider, what to change in its profile, and what closes its client."""


def _anthropic(endpoint: Endpoint, model: Model, limit_bytes: int) -> Parts:
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    provider = AnthropicProvider(
        base_url=endpoint.base_url.removesuffix("/messages").removesuffix("/v1"),
        # Given no key, the SDK would look for one in the environment and send it to this server.
        api_key=endpoint.api_key or "none",
        http_client=endpoint.http_client(limit_bytes),
    )
    provider.client.max_retries = 0
    return AnthropicModel, provider, None, provider.client.close


def _google(endpoint: Endpoint, model: Model, limit_bytes: int) -> Parts:
    from google import genai
    from pydantic_ai.models.google import GoogleModel

    url = re.fullmatch(r"(.*?)(?:/(v1\w*))?(?:/projects/([^/]+)/locations/([^/]+))?", endpoint.base_url)
    assert url is not None
    (base_url, version, project, location), is_vertex = url.groups(), endpoint.api == "google-cloud"
    http = endpoint.http_client(limit_bytes)
    options: dict[str, Any] = {
        # Left to itself, the SDK picks the host of the location.
        "base_url": None if base_url == "https://aiplatform.googleapis.com" else base_url,
        "api_version": version,
        "httpx_async_client": http,
        "extra_body": model.extra_body,
        "retry_options": {"attempts": 1},
    }
    key = endpoint.api_key if is_vertex else endpoint.api_key or "none"
    client = genai.Client(
        vertexai=is_vertex,
        api_key=key,
        project=project,
        location=location,
        http_options=genai.types.HttpOptions(**options),
    )
    provider: Any = infer_provider_class(endpoint.api)
    return GoogleModel, provider(client=client), None, http.aclose


def _openai(endpoint: Endpoint, model: Model, limit_bytes: int) -> Parts:
    from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

    from retinue.activities.models.openai_models import chat_model, responses_model

    vendor, is_responses = endpoint.vendor, endpoint.api.endswith("-responses")
    client = endpoint.openai_client(limit_bytes, "responses" if is_responses else "chat")
    if vendor in ("", "minimax", *_WITHOUT_THEIR_SDKS):
        provider: Any = OpenAICompatibleProvider(endpoint.provider_name, openai_client=client)
    else:
        provider = infer_provider_class(vendor)(openai_client=client)  # type: ignore[call-arg]

    known_as = model.base_model or endpoint.model
    profile: dict[str, Any] = _NO_THINKING_TAGS | {
        "supports_json_schema_output": endpoint.obeys_schema,
        # Gemini and Grok bill their thoughts as output, and count them only in `total_tokens`.
        "openai_chat_completion_tokens_omit_reasoning": True,
    }
    if vendor not in _KNOW_THEIR_CAP:
        # Only OpenAI's reasoning models, reached through a gateway, refuse `max_tokens`.
        reasons = (provider.model_profile(known_as) or {}).get("openai_supports_reasoning", False)
        profile["openai_chat_supports_max_completion_tokens"] = vendor == "" and reasons
    if vendor == "mistral":
        profile["openai_chat_send_back_thinking_parts"] = False
    if vendor == "minimax" or "minimax" in known_as.lower():
        profile["json_schema_transformer"] = profiles.InlineDefsJsonSchemaTransformer
    return (responses_model if is_responses else chat_model)(vendor), provider, profile, client.close

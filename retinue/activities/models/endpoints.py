"""A model's endpoint, and how each kind of server differs from OpenAI's."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from pydantic_ai.models import Model as Connection
from pydantic_ai.models import create_async_httpx2_client

from retinue.http_limits import limited
from retinue.schemas.errors import RetinueError
from retinue.schemas.limits import MIB
from retinue.schemas.team_file.llm import Api, Provider
from retinue.teams.variables import filled, variables

# Left to parse thoughts, Pydantic AI would cut up an answer that mentions the tags. With tags that never
# occur, the text reaches the workflow whole, and goes back to MiniMax whole, as MiniMax requires.
_NO_THINKING_TAGS = {"thinking_tags": ("<\0think>", "</\0think>")}

# Far above the limit on a reply, since JSON's escapes, repeated reasoning and a stream's framing all add to it.
_BODY_BYTES = 8 * MIB

_OPENAI = "api.openai.com"
_OPENROUTER = "openrouter.ai"


@dataclass(frozen=True)
class Endpoint:
    """A provider and a model's name, with the environment filled in."""

    provider_name: str
    api: Api
    base_url: str = field(repr=False)
    model: str
    api_key: str | None = field(default=None, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """The values that must not appear in an error message."""
    obeys_schema: bool = True
    calls_tools: bool = True

    @classmethod
    def of(cls, provider_name: str, provider: Provider, model: str) -> "Endpoint":
        values = variables(provider.variables(), f"the provider `{provider_name}`")
        return cls(
            provider_name=provider_name,
            api=provider.api,
            base_url=filled(provider.base_url, values),
            model=model,
            api_key=provider.api_key_env and values[provider.api_key_env],
            secrets=tuple(values.values()),
            # MiniMax ignores `response_format`, DeepSeek refuses it, and Anthropic takes few schemas.
            obeys_schema=provider.response_format and provider.api in ("openai", "vllm", "ollama"),
        )

    def connect(self) -> Connection:
        """The caller has to close the connection's `client`."""
        if urlsplit(self.base_url).scheme not in ("http", "https"):
            raise RetinueError(
                f"the `base_url` of `{self.provider_name}` does not start with http:// or https://"
            )
        # Given no key, the SDKs would look for one in the environment and send it to this server.
        options: dict[str, Any] = {
            "api_key": self.api_key or "none",
            "http_client": limited(create_async_httpx2_client(), _BODY_BYTES),
        }
        if self.api == "anthropic":
            from pydantic_ai.models.anthropic import AnthropicModel
            from pydantic_ai.providers.anthropic import AnthropicProvider

            base_url = self.base_url.rstrip("/").removesuffix("/v1")
            return AnthropicModel(self.model, provider=AnthropicProvider(base_url=base_url, **options))

        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.models.openrouter import OpenRouterModel

        provider = self._openai_provider(base_url=self.base_url, **options)
        # Only this one sends `reasoning_details` back, without which Gemini refuses a tool's result.
        kind = OpenRouterModel if self._host == _OPENROUTER else OpenAIChatModel
        return kind(self.model, provider=provider, profile=self._profile(provider))

    @property
    def _host(self) -> str | None:
        return urlsplit(self.base_url).hostname

    def _openai_provider(self, **options: Any) -> Any:
        from pydantic_ai.providers import deepseek, ollama, openai, openai_compatible, openrouter, vllm

        if self._host == _OPENAI:
            return openai.OpenAIProvider(**options)
        if self._host == _OPENROUTER:
            return openrouter.OpenRouterProvider(**options)
        known = {
            "deepseek": deepseek.DeepSeekProvider,
            "ollama": ollama.OllamaProvider,
            "vllm": vllm.VLLMProvider,
        }
        if self.api in known:
            return known[self.api](**options)
        return openai_compatible.OpenAICompatibleProvider(self.provider_name, **options)

    def _profile(self, provider: Any) -> Any:
        from pydantic_ai.profiles import InlineDefsJsonSchemaTransformer

        profile: dict[str, Any] = _NO_THINKING_TAGS | {
            "supports_json_schema_output": self.obeys_schema,
            "native_output_requires_schema_in_instructions": False,
            # Gemini bills its thoughts as output, and counts them only in `total_tokens`.
            "openai_chat_completion_tokens_omit_reasoning": True,
        }
        if self._host not in (_OPENAI, _OPENROUTER):
            # A server that does not know `max_completion_tokens` ignores it, and the budget with it.
            # Only OpenAI's reasoning models, reached through a gateway, refuse `max_tokens`.
            reasons = (provider.model_profile(self.model) or {}).get("openai_supports_reasoning", False)
            profile["openai_chat_supports_max_completion_tokens"] = self.api == "openai" and reasons
        if self.api == "minimax" or "minimax" in self.model.lower():
            profile["json_schema_transformer"] = InlineDefsJsonSchemaTransformer
        return profile

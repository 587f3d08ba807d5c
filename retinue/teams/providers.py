"""The providers that a team can name without an entry, and which of them an entry's URL leads to."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from retinue.schemas.base import Mistake
from retinue.schemas.errors import suggest
from retinue.schemas.team_file.definition import LOCAL
from retinue.schemas.team_file.llm import Api, Provider
from retinue.schemas.team_file.team import Team


class WellKnown(NamedTuple):
    api: Api
    base_url: str
    api_key_env: str | None
    hosts: str = ""
    """A pattern for the hosts at which it speaks OpenAI's APIs, each in its own way."""


_VERTEX = (
    "https://aiplatform.googleapis.com/v1/projects/${GOOGLE_CLOUD_PROJECT}/locations/${GOOGLE_CLOUD_LOCATION}"
)

WELL_KNOWN = {
    "openai": WellKnown(
        "openai-responses", "https://api.openai.com/v1", "OPENAI_API_KEY", r"(\w+\.)?api\.openai\.com"
    ),
    "anthropic": WellKnown("anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    "google": WellKnown("google", "https://generativelanguage.googleapis.com", "GEMINI_API_KEY"),
    "google-cloud": WellKnown("google-cloud", _VERTEX, None),
    "bedrock": WellKnown("bedrock", "https://bedrock-runtime.${AWS_REGION}.amazonaws.com", None),
    "azure": WellKnown(
        "azure-responses",
        "${AZURE_OPENAI_ENDPOINT}",
        "AZURE_OPENAI_API_KEY",
        r".+\.(openai|cognitiveservices)\.azure\.com",
    ),
    "alibaba": WellKnown(
        "alibaba",
        "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        "DASHSCOPE_API_KEY",
        r".*(dashscope.*|\.maas)\.aliyuncs\.com",
    ),
    "cerebras": WellKnown("cerebras", "https://api.cerebras.ai/v1", "CEREBRAS_API_KEY", r"api\.cerebras\.ai"),
    "deepseek": WellKnown("deepseek", "https://api.deepseek.com", "DEEPSEEK_API_KEY", r"api\.deepseek\.com"),
    "fireworks": WellKnown(
        "fireworks", "https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY", r"api\.fireworks\.ai"
    ),
    "groq": WellKnown("groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY", r"api\.groq\.com"),
    "minimax": WellKnown(
        "minimax", "https://api.minimax.io/v1", "MINIMAX_API_KEY", r"api\.minimaxi?\.(io|com)"
    ),
    "mistral": WellKnown("mistral", "https://api.mistral.ai/v1", "MISTRAL_API_KEY", r"\w+\.mistral\.ai"),
    "moonshotai": WellKnown(
        "moonshotai", "https://api.moonshot.ai/v1", "MOONSHOT_API_KEY", r"api\.moonshot\.(ai|cn)"
    ),
    "openrouter": WellKnown(
        "openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", r"(\w+\.)?openrouter\.ai"
    ),
    "together": WellKnown(
        "together", "https://api.together.xyz/v1", "TOGETHER_API_KEY", r"api\.together\.(xyz|ai)"
    ),
    "xai": WellKnown("xai", "https://api.x.ai/v1", "XAI_API_KEY", r"(.+\.)?api\.x\.ai"),
    "zai": WellKnown("zai", "https://api.z.ai/api/paas/v4", "ZAI_API_KEY", r"api\.z\.ai|open\.bigmodel\.cn"),
    "ollama": WellKnown("ollama", "http://127.0.0.1:11434/v1", None),
    "vllm": WellKnown("vllm", "http://127.0.0.1:8000/v1", None),
}

_BOTH_APIS = {"openai": ("openai", "openai-responses"), "azure": ("azure", "azure-responses")}


def provider_named(team: Team, name: str) -> Provider | None:
    """The team's entry, completed from the well-known provider of that name. None for `local`."""
    declared = team.providers.get(name, Provider())
    if declared.base_url:
        return declared
    if name in team.providers and name not in WELL_KNOWN:
        raise Mistake(f"the provider `{name}` has no `base_url`", "add it")
    if name == LOCAL:
        return None
    if name not in WELL_KNOWN:
        remedy = suggest(name, [*team.providers, *WELL_KNOWN, LOCAL], "declare it under `providers`")
        raise Mistake(f"unknown provider `{name}`", remedy)
    known = WELL_KNOWN[name]
    choices = _BOTH_APIS.get(name, ("openai-responses",) if known.hosts else ())
    has_chosen = "api" in declared.model_fields_set and declared.api in choices
    return declared.model_copy(
        update={
            "api": declared.api if has_chosen else known.api,
            "base_url": known.base_url,
            "api_key_env": declared.api_key_env or known.api_key_env,
        }
    )


def vendor_of(api: Api, base_url: str) -> str:
    """The well-known provider whose ways a server has, or "" for any other server of OpenAI's APIs."""
    if api not in _BOTH_APIS["openai"]:
        return api.removesuffix("-responses")
    host = urlsplit(base_url).hostname or ""
    return next((name for name, it in WELL_KNOWN.items() if host and re.fullmatch(it.hosts, host)), "")

"""Decides which model serves an agent, and at what price."""

import re
from typing import Any

from retinue.schemas.base import VARIABLE, Mistake
from retinue.schemas.limits import LOCAL_CONTEXT_TOKENS
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.definition import LOCAL, Definition, Embedding, Model
from retinue.schemas.team_file.llm import EXAMPLE_MODEL, Llm, Provider
from retinue.schemas.team_file.team import Team
from retinue.teams.prices import highest_prices, price_list_entry
from retinue.teams.providers import provider_named

SMALLEST_LOCAL_MODEL = f"{LOCAL}:HuggingFaceTB/SmolLM2-135M-Instruct"

# Setting these in `extra_body` would break what the engine promises, such as a reply's size and the tools on
# offer.
_ENGINE_KEYS = (
    "max_tokens",
    "max_completion_tokens",
    "messages",
    "model",
    "n",
    "stream",
    "tools",
    "max_output_tokens",
    "input",
    "contents",
    "maxOutputTokens",
    "candidateCount",
    "candidate_count",
)

# Of OpenAI's two APIs, only Chat Completions takes these.
_CHAT_KEYS = {
    "audio",
    "frequency_penalty",
    "logit_bias",
    "logprobs",
    "modalities",
    "prediction",
    "presence_penalty",
    "reasoning_effort",
    "response_format",
    "seed",
    "stop",
    "tool_choice",
    "verbosity",
    "web_search_options",
}
_LEAST_FOR_RESPONSES = 16

_PASSED_ON = (
    "base_model",
    "reasoning",
    "max_tokens",
    "temperature",
    "top_p",
    "seed",
    "extra_body",
    "rate_limit_wait",
)
_MODELS_OWN_KEYS = ("price", "extra_body", "context_tokens", "base_model", "reasoning")


def names_a_model(team: Team, agent: Agent) -> bool:
    return bool(agent.llm.model or team.llm.model)


def models_for(team: Team, agent: Agent, default: Llm) -> list[Model]:
    """The agent's model, then its fallbacks. `default` is used by an agent that names none."""
    llm = _merged(team.llm, agent.llm)
    if llm.model is None:
        if llm.provider is not None:
            raise Mistake(f"`llm` names the provider `{llm.provider}` and no model", "add `model:`")
        llm = _merged(llm, default)
    return [_model(team, choice) for choice in (llm, *(_merged(llm, other) for other in llm.fallback or ()))]


def with_model(definition: Definition, name: str) -> Definition:
    """A copy in which every agent, sub-teams included, uses one model and no fallbacks."""
    provider, _, model = name.partition(":")
    if not (provider and model):
        raise Mistake(f"`{name}` does not name a model", f"write provider:name, such as {EXAMPLE_MODEL}")
    team, other = definition.team, Llm(provider=provider, model=model)
    roles = definition.agents.values()
    models = {role.name: [_model(team, _merged(_merged(team.llm, role.llm), other))] for role in roles}
    changed = definition.with_team(
        team,
        models=models,
        teams={path: with_model(sub_team, name) for path, sub_team in definition.teams.items()},
    )
    budgets = [team.budget, *team.budget.periods.values(), *(role.budget for role in roles)]
    if any(budget.usd for budget in budgets) and changed.unpriced:
        raise Mistake(f"a budget in USD cannot hold, because `{name}` has no known price", "budget in tokens")
    return changed


def embedding_for(team: Team) -> Embedding:
    provider, _, name = team.memory.embedder.partition(":")
    if not (provider and name):
        raise Mistake(
            f"`{team.memory.embedder}` does not name a model", "write provider:name, or local:HUB_NAME"
        )
    if provider == "sentence-transformers" and provider not in team.providers:
        return Embedding(name=name, library="sentence-transformers")
    server = provider_named(team, provider)
    if server is not None and server.api in ("bedrock", "google-cloud"):
        raise Mistake(
            f"`{provider}` cannot be an embedder", "name a provider that has OpenAI's embeddings API"
        )
    return Embedding(provider=server, name=name)


def _merged(base: Llm, over: Llm) -> Llm:
    given = {key: value for key, value in over if value is not None}
    if base.model and any(
        given.get(key, value) != value for key, value in base if key in ("provider", "model")
    ):
        # These settings belong to the base's model, so they do not carry over to another.
        given = dict.fromkeys(_MODELS_OWN_KEYS) | given
    return base.model_copy(update=given)


def _model(team: Team, llm: Llm) -> Model:
    assert llm.model is not None
    if llm.provider is None:
        raise Mistake(
            f"the model `{llm.model}` has no provider",
            "write `llm: PROVIDER:NAME`, or give the two apart, as `{provider: PROVIDER, model: NAME}`",
        )
    if VARIABLE.search(llm.model):
        raise Mistake("a model's name cannot be a variable", "leave it out, and set RETINUE_MODEL instead")
    if reserved := next((key for key in _keys_of(llm.extra_body or {}) if key in _ENGINE_KEYS), None):
        raise Mistake(f"`extra_body` sets `{reserved}`, which the engine sets", "remove it")
    if llm.max_tokens and llm.context_tokens and llm.max_tokens >= llm.context_tokens:
        problem = (
            f"a reply of {llm.max_tokens:,} `max_tokens` leaves no room for a prompt in `context_tokens`"
        )
        raise Mistake(problem, "lower `max_tokens`, or leave it out")
    provider = provider_named(team, llm.provider)
    declared = team.providers.get(llm.provider, Provider())
    if provider is not None and provider.api.endswith("-responses") and provider.api != declared.api:
        provider = _for_its_settings(provider, llm)
    listed = price_list_entry(llm.provider, provider, llm.base_model or llm.model)
    own_window = LOCAL_CONTEXT_TOKENS if provider is None else listed and listed.context_window
    return Model(
        provider_name=llm.provider,
        provider=provider,
        name=llm.model,
        context_tokens=llm.context_tokens or own_window,
        prompt_cache=llm.prompt_cache is not False,
        prices={0: llm.price} if llm.price else highest_prices(listed) if listed else {},
        **{key: getattr(llm, key) for key in _PASSED_ON},
    )


def _keys_of(extra_body: dict[str, Any]) -> list[str]:
    """With those of Gemini's settings, which are a level down."""
    inner = [extra_body.get(key) for key in ("generationConfig", "generation_config")]
    return [*extra_body, *(key for it in inner if isinstance(it, dict) for key in it)]


def _for_its_settings(provider: Provider, llm: Llm) -> Provider:
    """OpenAI's Responses API, or Chat Completions for a model or a setting that only that API takes."""
    needs_chat = (
        llm.seed is not None
        or (llm.max_tokens or _LEAST_FOR_RESPONSES) < _LEAST_FOR_RESPONSES
        or not _CHAT_KEYS.isdisjoint(llm.extra_body or ())
        or re.search("-(search|audio)", llm.model or "")
    )
    return (
        provider.model_copy(update={"api": provider.api.removesuffix("-responses")})
        if needs_chat
        else provider
    )

"""Decides which model serves an agent, and at what price."""

from datetime import UTC, datetime
from typing import Any

from retinue.schemas.base import VARIABLE, Mistake
from retinue.schemas.errors import suggest
from retinue.schemas.limits import LOCAL_CONTEXT_TOKENS
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.definition import LOCAL, Definition, Embedding, Model
from retinue.schemas.team_file.llm import Api, Llm, Price, Provider
from retinue.schemas.team_file.team import Team

SMALLEST_LOCAL_MODEL = f"{LOCAL}:HuggingFaceTB/SmolLM2-135M-Instruct"

_WELL_KNOWN: dict[str, tuple[Api, str, str | None]] = {
    "openai": ("openai", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": ("anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    "deepseek": ("deepseek", "https://api.deepseek.com", "DEEPSEEK_API_KEY"),
    "minimax": ("minimax", "https://api.minimax.io/v1", "MINIMAX_API_KEY"),
    "openrouter": ("openai", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "ollama": ("ollama", "http://127.0.0.1:11434/v1", None),
    "vllm": ("vllm", "http://127.0.0.1:8000/v1", None),
}

# Setting these in `extra_body` would break what the engine promises, such as a reply's size and the tools on
# offer.
_ENGINE_KEYS = ("max_tokens", "max_completion_tokens", "messages", "model", "n", "stream", "tools")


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
        raise Mistake(f"`{name}` does not name a model", "write provider:name, such as openai:gpt-5-mini")
    team, other = definition.team, Llm(provider=provider, model=model)
    models = {
        agent.name: [_model(team, _merged(_merged(team.llm, agent.llm), other))] for agent in team.agents
    }
    changed = definition.with_team(
        team,
        models=models,
        teams={path: with_model(sub_team, name) for path, sub_team in definition.teams.items()},
    )
    budgets = [team.budget, *team.budget.periods.values(), *(agent.budget for agent in team.agents)]
    if any(budget.usd for budget in budgets) and changed.unpriced:
        raise Mistake(f"a budget in USD cannot hold, because `{name}` has no known price", "budget in tokens")
    return changed


def embedding_for(team: Team) -> Embedding:
    provider, _, name = team.memory.embedder.partition(":")
    if not (provider and name):
        raise Mistake(
            f"`{team.memory.embedder}` does not name a model", "write provider:name, or local:HUB_NAME"
        )
    return Embedding(provider=_provider(team, provider), name=name)


def _merged(base: Llm, over: Llm) -> Llm:
    given = {key: value for key, value in over if value is not None}
    if base.model and any(
        given.get(key, value) != value for key, value in base if key in ("provider", "model")
    ):
        # These settings belong to the base's model, so they do not carry over to another.
        given = dict.fromkeys(["price", "extra_body", "context_tokens"]) | given
    return base.model_copy(update=given)


def _model(team: Team, llm: Llm) -> Model:
    assert llm.model is not None
    if llm.provider is None:
        raise Mistake(f"the model `{llm.model}` has no provider", "add `provider:`, or write provider:name")
    if VARIABLE.search(llm.model):
        raise Mistake("a model's name cannot be a variable", "leave it out, and set RETINUE_MODEL instead")
    if reserved := next((key for key in llm.extra_body or () if key in _ENGINE_KEYS), None):
        raise Mistake(f"`extra_body` sets `{reserved}`, which the engine sets", "remove it")
    if llm.max_tokens and llm.context_tokens and llm.max_tokens >= llm.context_tokens:
        problem = (
            f"a reply of {llm.max_tokens:,} `max_tokens` leaves no room for a prompt in `context_tokens`"
        )
        raise Mistake(problem, "lower `max_tokens`, or leave it out")
    provider = _provider(team, llm.provider)
    listed = _price_list_entry(llm.provider, provider, llm.model)
    own_window = LOCAL_CONTEXT_TOKENS if provider is None else listed and listed.context_window
    return Model(
        provider_name=llm.provider,
        provider=provider,
        name=llm.model,
        context_tokens=llm.context_tokens or own_window,
        prompt_cache=llm.prompt_cache is not False,
        prices={0: llm.price} if llm.price else _highest_prices(listed) if listed else {},
        **{key: getattr(llm, key) for key in ("max_tokens", "temperature", "top_p", "seed", "extra_body")},
    )


def _provider(team: Team, name: str) -> Provider | None:
    declared = team.providers.get(name, Provider())
    if declared.base_url:
        return declared
    if name in team.providers and name not in _WELL_KNOWN:
        raise Mistake(f"the provider `{name}` has no `base_url`", "add it")
    if name == LOCAL:
        return None
    if name not in _WELL_KNOWN:
        remedy = suggest(name, [*team.providers, *_WELL_KNOWN, LOCAL], "declare it under `providers`")
        raise Mistake(f"unknown provider `{name}`", remedy)
    api, base_url, api_key_env = _WELL_KNOWN[name]
    return declared.model_copy(
        update={"api": api, "base_url": base_url, "api_key_env": declared.api_key_env or api_key_env}
    )


def _price_list_entry(provider_name: str, provider: Provider | None, model: str) -> Any:
    """The model's entry in genai-prices, which is also where Pydantic AI's profiles get its window."""
    if provider is None or provider.api in ("ollama", "vllm"):
        return None
    import genai_prices

    seller = provider_name if provider_name in _WELL_KNOWN else provider.api
    try:
        return genai_prices.calc_price(genai_prices.Usage(), model, provider_id=seller).model
    except LookupError:
        return None


def _highest_prices(listed: Any) -> dict[int, Price]:
    """The prices for each tier of input.

    Where they vary over the day, the highest is taken, so that a budget holds.
    """
    today = datetime.now(UTC)
    hourly = [vars(listed.get_prices(today.replace(hour=hour, minute=45))) for hour in range(24)]
    rates = {key: [hour.get(f"{key}_mtok") for hour in hourly] for key in Price.model_fields}
    starts = {tier.start for day in rates.values() for rate in day for tier in getattr(rate, "tiers", ())}
    prices = {}
    for start in sorted({0, *starts}):
        highest = {
            key: max(_rate_above(start, rate) for rate in day) for key, day in rates.items() if all(day)
        }
        if not {"input", "output"} <= highest.keys():
            return {}
        prices[start] = Price(**highest)
    return prices


def _rate_above(input_tokens: int, rate: Any) -> float:
    tiers = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= input_tokens]
    return float(tiers[-1] if tiers else getattr(rate, "base", rate))

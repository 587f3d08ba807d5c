"""Checks a team's models against what Pydantic AI and genai-prices know of them."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from retinue.schemas.base import Location
from retinue.schemas.team_file.definition import Model
from retinue.schemas.team_file.team import Team
from retinue.teams.check.report import Report
from retinue.teams.prices import price_list_entry
from retinue.teams.providers import vendor_of

_NOTICE = timedelta(days=90)
_SCHEDULES = {
    "openai": "OPENAI_MODEL_DEPRECATIONS",
    "anthropic": "ANTHROPIC_MODEL_DEPRECATIONS",
    "google": "GEMINI_API_MODEL_DEPRECATIONS",
    "google-cloud": "GOOGLE_CLOUD_MODEL_DEPRECATIONS",
}


def check_models(team: Team, models: dict[str, list[Model]], report: Report) -> None:
    seen: set[str] = set()
    for place, agent in team.roles():
        at: Location = (*place, "llm") if agent.llm.model else ("llm",)
        for model in models.get(agent.name, ()):
            if place[0] == "agents" and agent.tools and _refuses_tools(model):
                problem = (
                    f"`{model}` refuses the tools of `{agent.name}` on Chat Completions while it reasons"
                )
                remedy = (
                    "use `api: openai-responses`, with no `seed` and no `extra_body` that is meant for "
                    "Chat Completions, or set `reasoning: none`"
                )
                report.error(at, problem, remedy)
            if str(model) not in seen and (found := retirement_of(model)):
                report.warn(at, *found, "retired_model")
            seen.add(str(model))


def retirement_of(model: Model) -> tuple[str, str] | None:
    """The problem and its remedy, if the provider has retired the model or is about to."""
    if model.provider is None:
        return None
    name, vendor = model.base_model or model.name, vendor_of(model.provider.api, model.provider.base_url)
    if (notice := _schedule_of(vendor).get(name)) is None:
        listed = price_list_entry(model.provider_name, model.provider, name) if vendor else None
        return (f"`{model}` is deprecated", "name a newer model") if listed and listed.deprecated else None
    today, day = datetime.now(UTC).date(), notice.retirement_date
    if day is None or day > today + _NOTICE:
        return None
    problem = f"`{model}` {'was' if day <= today else 'will be'} retired on {day}"
    return problem, f"use `{notice.replacement}`" if notice.replacement else "name a newer model"


def _schedule_of(vendor: str) -> dict[str, Any]:
    # Pydantic AI's public profiles have the same dates, but import each provider's SDK, which may be missing.
    with suppress(ImportError, AttributeError):
        if vendor in _SCHEDULES:
            from pydantic_ai.providers import _model_deprecations

            return dict(getattr(_model_deprecations, _SCHEDULES[vendor]))
    return {}


def _refuses_tools(model: Model) -> bool:
    provider = model.provider
    if provider is None or provider.api != "openai" or vendor_of(provider.api, provider.base_url) != "openai":
        return False
    from pydantic_ai.providers.openai import OpenAIProvider

    profile: Any = OpenAIProvider.model_profile(model.base_model or model.name)
    effort = (model.extra_body or {}).get("reasoning_effort", model.reasoning)
    reasons = effort != "none" if effort else profile["thinking_enabled_by_default"]
    return bool(
        profile["openai_chat_function_tools_require_reasoning_off"]
        and (reasons or profile["thinking_always_enabled"])
    )

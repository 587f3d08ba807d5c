"""Looks a model up in the price list of genai-prices."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from retinue.schemas.team_file.llm import Price, Provider
from retinue.teams.providers import WELL_KNOWN, vendor_of

_LISTED_AS = {"bedrock": "aws", "google-cloud": "google", "xai": "x-ai", "": "openai"}


def price_list_entry(provider_name: str, provider: Provider | None, model: str) -> Any:
    """The model's entry in genai-prices, which is also where Pydantic AI's profiles get its window."""
    if provider is None or provider.api in ("ollama", "vllm"):
        return None
    import genai_prices

    # A gateway is priced as the provider whose name it has, or else whose API it speaks.
    vendors = [provider_name] if provider_name in WELL_KNOWN else []
    vendors.append(vendor_of(provider.api, ""))
    sellers: list[dict[str, Any]] = [{"provider_id": _LISTED_AS.get(it, it)} for it in vendors]
    for seller in [{"provider_api_url": provider.base_url}, *sellers]:
        with suppress(LookupError):
            return genai_prices.calc_price(genai_prices.Usage(), model, **seller).model
    return None


def highest_prices(listed: Any) -> dict[int, Price]:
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

"""Budget arithmetic: a call reserves its highest possible cost, and then settles at its real cost."""

from pydantic import Field

from retinue.schemas.base import Mutable
from retinue.schemas.envelope import Spend
from retinue.schemas.payloads.calls import Usage
from retinue.schemas.payloads.coordination import Amount, Shortfall
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.definition import Model

# Some servers add a system prompt that explains tool use.
TOKENS_FOR_TOOL_USE = 600


class BudgetAccount(Mutable):
    owner: str
    budget: Budget
    spent: Spend = Field(default_factory=Spend)
    reserved: list[Spend] = Field(default_factory=list)

    def shortfall(self, need: Spend) -> Shortfall | None:
        """Why `need` does not fit beside what is spent and reserved, or None if it fits."""
        if not (excess := Amount.of(self.spent, *self.reserved, need).over(self.budget)):
            return None
        return Shortfall.of(self.owner, "its", self.budget, Amount.of(self.spent), Amount.of(need), excess)

    def top_up(self, more: Amount) -> None:
        self.budget = more.added_to(self.budget)

    def reserve(self, need: Spend) -> None:
        self.reserved.append(need)

    def settle(self, reservation: Spend, charge: Spend) -> None:
        self.reserved.remove(reservation)
        self.spent += charge


def reservation_for(model: Model, input_tokens: int) -> Spend:
    """The most that a request can cost."""
    assert model.max_tokens is not None
    rates = [
        (max(price.input, price.cache_read or 0, price.cache_write or 0), price.output)
        for start, price in model.prices.items()
        if start <= input_tokens
    ]
    costs = [(input_tokens * rate_in + model.max_tokens * rate_out) / 1e6 for rate_in, rate_out in rates]
    return Spend(input_tokens=input_tokens, output_tokens=model.max_tokens, cost_usd=max(costs, default=None))


def charge_for(model: Model, usage: Usage) -> Spend:
    cost_usd = usage.cost_usd
    if cost_usd is None and model.prices:
        price = model.prices[max(start for start in model.prices if start < max(usage.input_tokens, 1))]
        fresh = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
        micro_usd = (
            fresh * price.input
            + usage.cached_tokens * (price.input if price.cache_read is None else price.cache_read)
            + usage.cache_write_tokens * (price.input if price.cache_write is None else price.cache_write)
            + usage.output_tokens * price.output
        )
        cost_usd = round(micro_usd / 1e6, 12)
    return Spend(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens, cost_usd=cost_usd)

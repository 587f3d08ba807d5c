"""What tasks and workers ask of a team's steward: the one workflow that keeps what its tasks share."""

from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from retinue.schemas.base import Frozen
from retinue.schemas.envelope import Spend
from retinue.schemas.payloads.breaker import Breaker, Health
from retinue.schemas.payloads.fork import BatchBudget
from retinue.schemas.team_file.agent import BreakerSettings
from retinue.schemas.team_file.budget import Budget, Period, PeriodBudget

COORDINATOR_TYPE = "Steward"
AGENTS_MEMO = "agents"
BREAKER_MEMO = "breaker "
"""Breakers are in the steward's memos, so reading them needs no worker and adds nothing to its history."""

BATCH_OWNER = "the batch"

COPY_SECONDS = 2
"""How old a worker's copy of the breakers may be."""


def coordinator_id(team: str) -> str:
    return f"retinue-steward-{team}"


def breakers_in(memos: Mapping[str, Any]) -> list[Breaker]:
    return [Breaker.model_validate(memo) for key, memo in memos.items() if key.startswith(BREAKER_MEMO)]


class RegisterAgents(Frozen):
    """A worker names the team's agents. Its answer also shows that earlier orders have been carried out."""

    kind: Literal["roll"] = "roll"
    agents: list[str]


class Report(Frozen):
    kind: Literal["report"] = "report"
    agent: str
    tenant: str
    caller: str
    attempt: str
    health: Health
    said: str
    settings: BreakerSettings


class Probe(Frozen):
    kind: Literal["probe"] = "probe"
    agent: str
    tenant: str
    caller: str
    seconds: float


class Order(Frozen):
    """The argument of the signal `order`. With no tenant, it is for all."""

    action: Literal["freeze", "release"]
    agent: str
    tenant: str | None = None
    by: str
    note: str = ""

    def covers(self, breaker: Breaker) -> bool:
        return breaker.agent == self.agent and self.tenant in (None, breaker.tenant)

    def shows_in(self, breakers: list[Breaker]) -> bool:
        if self.action == "freeze":
            return any(it.frozen and (it.agent, it.tenant) == (self.agent, self.tenant) for it in breakers)
        return not any(self.covers(it) and it.state != "ok" for it in breakers)


class Caps(Frozen):
    concurrency: int | None = None
    rates: list[tuple[int, float]] = Field(default_factory=list)
    """Each is a number of starts, and the seconds within which they are allowed."""


class Claim(Frozen):
    """A worker says how many of its calls to one capped server are running, and how many want to."""

    kind: Literal["claim"] = "claim"
    name: str
    caps: Caps
    worker: str
    running: int
    waiting: int
    waited_seconds: float


class Amount(Frozen):
    tokens: int = 0
    usd: float = 0

    @classmethod
    def of(cls, *spends: Spend) -> "Amount":
        usd = round(sum(spend.cost_usd or 0 for spend in spends), 12)
        return cls(tokens=sum(spend.tokens for spend in spends), usd=usd)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(tokens=self.tokens + other.tokens, usd=round(self.usd + other.usd, 12))

    def __sub__(self, other: "Amount") -> "Amount":
        return self + other * -1

    def __mul__(self, times: int) -> "Amount":
        return Amount(tokens=self.tokens * times, usd=round(self.usd * times, 12))

    def or_nothing(self) -> "Amount":
        """Without what is below zero."""
        return Amount(tokens=max(self.tokens, 0), usd=max(self.usd, 0))

    def as_spend(self) -> Spend:
        return Spend(input_tokens=self.tokens, cost_usd=self.usd)

    def __bool__(self) -> bool:
        return bool(self.tokens or self.usd)

    def over(self, budget: Budget) -> dict[str, int | float]:
        """By how much it passes each limit that it passes."""
        limits = [("tokens", self.tokens, budget.tokens), ("usd", self.usd, budget.usd)]
        return {unit: round(it - limit, 12) for unit, it, limit in limits if limit is not None and it > limit}

    def added_to(self, budget: Budget) -> Budget:
        tokens, usd = budget.tokens, budget.usd
        return Budget(tokens=tokens and tokens + self.tokens, usd=usd and round(usd + self.usd, 12))


class Lease(Frozen):
    """A task books what it has spent, gives the rest of its lease back, and may ask for more."""

    kind: Literal["lease"] = "lease"
    holder: str
    number: int
    workflow_id: str
    tenant: str
    budgets: dict[Period, PeriodBudget]
    batch: BatchBudget | None = None
    spent: Amount
    """Since its last message."""
    in_flight: Amount
    need: Amount
    top_ups: dict[str, Amount] = Field(default_factory=dict)
    """By the id of the hold in which a person granted each."""


class Shortfall(Frozen):
    message: str
    top_up: dict[str, int | float]

    @classmethod
    def of(
        cls, owner: str, its: str, budget: Budget, spent: Amount, need: Amount, excess: dict[str, int | float]
    ) -> Self:
        if "tokens" in excess:
            figures, next_call = (
                f"{spent.tokens:,} of {its} {budget.tokens:,} tokens",
                f"take {need.tokens:,}",
            )
        else:
            figures, next_call = f"${spent.usd:.6g} of {its} ${budget.usd:g}", f"cost ${need.usd:.6g}"
        return cls(message=f"{owner} has spent {figures}, and the next call could {next_call}", top_up=excess)


class Leased(Frozen):
    """With neither more than `in_flight` nor a shortfall, other tasks hold what is left."""

    held: Amount
    day: date
    shortfall: Shortfall | None = None


class Queue(Frozen):
    """A task joins the queue for a value of `exclusive`, or leaves it."""

    kind: Literal["queue"] = "queue"
    key: str
    workflow_id: str
    leave: bool = False


CoordinatorRequest = Annotated[
    RegisterAgents | Report | Probe | Claim | Lease | Queue, Field(discriminator="kind")
]


class CoordinatorReply(Frozen):
    """The steward's reply to one matter."""

    breaker: Breaker | None = None
    admitted: int = 0
    leased: Leased | None = None
    first: str | None = None
    """Whose turn it is in a queue. None if it is empty, or there is no room to join it."""

"""Requests to a team's coordinator, the workflow that keeps what the team's tasks share, and its replies."""

from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import Field
from typing_extensions import TypeAliasType

from retinue.schemas.base import Frozen, omitted
from retinue.schemas.envelope import Spend
from retinue.schemas.errors import clip
from retinue.schemas.ledger.event import Event
from retinue.schemas.payloads.breaker import Breaker, Health
from retinue.schemas.payloads.fork import BatchBudget
from retinue.schemas.team_file.agent import BreakerSettings
from retinue.schemas.team_file.budget import Budget, Period, PeriodBudget

COORDINATOR_TYPE = "Steward"
AGENTS_MEMO = "agents"
TOOLS_MEMO = "tools"
PREVIOUS_RUN_MEMO = "previous run"
"""The run whose state a coordinator that starts afresh has yet to take over."""
BREAKER_MEMO = "breaker "
"""Breakers are in the coordinator's memos, so reading them needs no worker and adds nothing to its history."""

BATCH_OWNER = "the batch"

COPY_SECONDS = 2
"""How old a worker's copy of the breakers may be."""


def coordinator_id(team: str) -> str:
    return f"retinue-steward-{team}"


def breakers_in(memos: Mapping[str, Any]) -> list[Breaker]:
    return [Breaker.model_validate(memo) for key, memo in memos.items() if key.startswith(BREAKER_MEMO)]


class RegisterAgents(Frozen):
    """A worker lists the team's agents and tools. The reply proves that earlier orders have been carried out."""

    kind: Literal["roll"] = "roll"
    agents: list[str]
    tools: list[str] = omitted([])


class Report(Frozen):
    """A task reports the outcome of a model request to the agent's breaker."""

    kind: Literal["report"] = "report"
    agent: str
    tenant: str
    caller: str
    attempt: str
    health: Health
    said: str
    settings: BreakerSettings


class Probe(Frozen):
    """A worker asks to make the one trial request that a paused breaker allows."""

    kind: Literal["probe"] = "probe"
    agent: str
    tenant: str
    caller: str
    seconds: float


class Order(Frozen):
    """The argument of the signal `order`. An order with no tenant applies to all tenants."""

    action: Literal["freeze", "release"]
    agent: str = ""
    tool: str = omitted("")
    """Given in place of `agent`."""
    tenant: str | None = None
    by: str
    note: str = ""

    @property
    def breaker(self) -> Breaker:
        """The breaker that this order would set as a freeze."""
        reason = clip(": ".join(filter(None, [f"{self.by} froze it", self.note])), 300)
        return Breaker(agent=self.agent, tool=self.tool, tenant=self.tenant, frozen=True, reason=reason)

    def covers(self, breaker: Breaker) -> bool:
        is_same = (breaker.agent, breaker.tool) == (self.agent, self.tool)
        return is_same and self.tenant in (None, breaker.tenant)

    def is_applied_to(self, breakers: list[Breaker]) -> bool:
        if self.action == "freeze":
            return any(it.frozen and self.covers(it) and it.tenant == self.tenant for it in breakers)
        return not any(self.covers(breaker) and breaker.state != "ok" for breaker in breakers)


class Caps(Frozen):
    concurrency: int | None = None
    rates: list[tuple[int, float]] = Field(default_factory=list)
    """Each is a number of starts, and the seconds within which they are allowed."""


class Claim(Frozen):
    """A worker reports how many of its calls to one capped server are running, and how many are waiting."""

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

    def at_least_zero(self) -> "Amount":
        """This amount, with any negative part raised to zero."""
        return Amount(tokens=max(self.tokens, 0), usd=max(self.usd, 0))

    def as_spend(self) -> Spend:
        return Spend(input_tokens=self.tokens, cost_usd=self.usd)

    def __bool__(self) -> bool:
        return bool(self.tokens or self.usd)

    def over(self, budget: Budget) -> dict[str, int | float]:
        """The excess over each limit of the budget that this amount exceeds."""
        limits = [("tokens", self.tokens, budget.tokens), ("usd", self.usd, budget.usd)]
        return {
            unit: round(amount - limit, 12)
            for unit, amount, limit in limits
            if limit is not None and amount > limit
        }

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
    """What the task has spent since its last request."""
    in_flight: Amount
    need: Amount
    top_ups: dict[str, Amount] = Field(default_factory=dict)
    """The top-ups that people have granted, by the id of the hold."""
    queues: bool = omitted(False)
    """If other tasks hold what it needs, the task waits for the signal `nudge`."""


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
    """The reply to a `Lease`.

    If `held` equals `in_flight` and there is no `shortfall`, other tasks hold the rest of the budget.
    """

    held: Amount
    day: date
    shortfall: Shortfall | None = None


class TopUp(Amount):
    hold_id: str
    accounts: list[str]
    """The names under which the coordinator keeps the budgets that it has raised."""


class Recovered(Frozen):
    """What the ledger has of a coordinator's state."""

    spent: dict[str, dict[str, Amount]]
    """For `daily`, `monthly` and `batch`: by the tenant, by "" for the whole team, or by the batch's id."""
    top_ups: list[TopUp]
    freezes: list[Breaker]


class Handover(Frozen):
    """The reply to the query `handover`, which a coordinator's successor makes."""

    packed: str = ""
    """Its whole state."""
    events: list[Event] = Field(default_factory=list)
    """Its newest events, which it may not have delivered."""


class Queue(Frozen):
    """A task joins the queue for a value of `exclusive`, or leaves it."""

    kind: Literal["queue"] = "queue"
    key: str
    workflow_id: str
    leave: bool = False


# Temporal's SDK strips a bare `Annotated` from a handler's argument, and Pydantic would then try every kind.
CoordinatorRequest = TypeAliasType(
    "CoordinatorRequest",
    Annotated[RegisterAgents | Report | Probe | Claim | Lease | Queue, Field(discriminator="kind")],
)


class CoordinatorReply(Frozen):
    """The coordinator's reply to one request."""

    breaker: Breaker | None = None
    admitted: int = 0
    leased: Leased | None = None
    first: str | None = None
    """The workflow at the head of the queue. None if the queue is empty, or there is no room to join it."""

"""The record of a circuit breaker, which keeps work from an agent that keeps failing, or from a frozen tool.

`workflows/policy/breaker.py` has the transitions.
"""

from datetime import datetime
from typing import Literal

from pydantic import Field

from retinue.schemas.base import Mutable, omitted
from retinue.schemas.values.value import digest

Health = Literal["ok", "refusal", "error", "broken"]
"""The outcome of one request. `broken` is the agent's own report that it is in an error state."""


class Breaker(Mutable):
    """An agent's breaker for one tenant, so that one tenant's inputs cannot stop the agent for the others.

    A breaker with no tenant is set by an operator, and covers all tenants.
    """

    agent: str
    tool: str = omitted("")
    """Set in place of `agent` for a tool, whose breaker only an operator opens."""
    tenant: str | None = None
    refusals: list[str] = Field(default_factory=list)
    errors: list[str] = Field(default_factory=list)
    """The ids of the attempts that failed since the last success. With ids, a repeated report counts once."""
    paused_until: datetime | None = None
    probe: str = ""
    probe_until: datetime | None = None
    frozen: bool = False
    tripped_by: str = ""
    reason: str = ""
    is_inherited: bool = omitted(False)
    """It is the top team's freeze of a tool, as a sub-team's worker sees it."""

    @property
    def key(self) -> str:
        return breaker_key(self.agent, self.tenant, self.tool)

    @property
    def kind(self) -> Literal["agent", "tool"]:
        return "tool" if self.tool else "agent"

    @property
    def name(self) -> str:
        return self.tool or self.agent

    @property
    def state(self) -> Literal["ok", "paused", "frozen"]:
        return "frozen" if self.frozen else "paused" if self.paused_until else "ok"

    @property
    def is_clean(self) -> bool:
        return self.state == "ok" and not (self.refusals or self.errors)

    @property
    def description(self) -> str:
        """Of a breaker that is open."""
        whose = "" if self.tenant in (None, "default") else f" for the tenant `{self.tenant}`"
        until = "a person releases it" if self.frozen else f"{self.paused_until:%Y-%m-%d %H:%M:%S} UTC"
        return f"`{self.name}` is {self.state}{whose} until {until}, because {self.reason}"

    def cleared(self) -> "Breaker":
        return Breaker(agent=self.agent, tool=self.tool, tenant=self.tenant)

    def probe_is_due(self, caller: str, now: datetime) -> bool:
        if self.frozen or self.paused_until is None or now < self.paused_until:
            return False
        return self.probe == caller or self.probe_until is None or now >= self.probe_until


def breaker_key(agent: str, tenant: str | None, tool: str = "") -> str:
    return (digest(agent, tenant, tool) if tool else digest(agent, tenant))[:16]

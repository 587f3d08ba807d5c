"""What keeps work from an agent that keeps failing."""

from datetime import datetime, timedelta
from typing import Literal

from pydantic import Field

from retinue.schemas.base import Mutable
from retinue.schemas.team_file.agent import BreakerSettings
from retinue.schemas.value import digest

Health = Literal["ok", "refusal", "error", "broken"]
"""What one request showed. `broken` is the agent's own report that it is in an error state."""


class Breaker(Mutable):
    """An agent has one for each tenant, so that one tenant's inputs cannot stop it for the others.

    The one with no tenant is an operator's, and covers all.
    """

    agent: str
    tenant: str | None = None
    refusals: list[str] = Field(default_factory=list)
    errors: list[str] = Field(default_factory=list)
    """The attempts that failed since the last success. Ids, so that a repeated report counts once."""
    paused_until: datetime | None = None
    probe: str = ""
    probe_until: datetime | None = None
    frozen: bool = False
    tripped_by: str = ""
    reason: str = ""

    @property
    def key(self) -> str:
        return breaker_key(self.agent, self.tenant)

    @property
    def state(self) -> Literal["ok", "paused", "frozen"]:
        return "frozen" if self.frozen else "paused" if self.paused_until else "ok"

    @property
    def is_clean(self) -> bool:
        return self.state == "ok" and not (self.refusals or self.errors)

    def probe_is_due(self, caller: str, now: datetime) -> bool:
        if self.frozen or self.paused_until is None or now < self.paused_until:
            return False
        return self.probe == caller or self.probe_until is None or now >= self.probe_until

    def start_probe(self, caller: str, seconds: float, now: datetime) -> None:
        """After a pause, one caller may try. If it never reports, another may after `seconds`."""
        if self.probe_is_due(caller, now):
            self.probe, self.probe_until = caller, now + timedelta(seconds=seconds)

    def note(
        self, caller: str, attempt: str, health: Health, said: str, settings: BreakerSettings, now: datetime
    ) -> None:
        if self.frozen:
            return
        if health == "broken":
            self.frozen, self.tripped_by, self.reason = True, attempt, f"it reported an error state: {said}"
        elif self.paused_until is not None and caller != self.probe:
            return  # It was in flight before the pause.
        elif health == "ok":
            self.release()
        else:
            streak = self.refusals if health == "refusal" else self.errors
            if self.paused_until is None and attempt not in streak:
                streak.append(attempt)
            limit = settings.refusals if health == "refusal" else settings.errors
            if self.paused_until is not None or (limit is not None and len(streak) >= limit):
                cause = "its probe failed" if self.probe else f"{len(streak)} {health}s in a row"
                self.paused_until = now + timedelta(seconds=settings.pause)
                self.probe, self.probe_until = "", None
                self.tripped_by, self.reason = attempt, f"{cause}: {said}"

    def release(self) -> None:
        self.refusals, self.errors, self.frozen = [], [], False
        self.paused_until = self.probe_until = None
        self.probe = self.tripped_by = self.reason = ""


def breaker_key(agent: str, tenant: str | None) -> str:
    return digest(agent, tenant)[:16]

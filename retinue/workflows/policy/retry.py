"""Decides whether a failed call is retried, and after what delay."""

from datetime import datetime, timedelta

from pydantic import Field

from retinue.schemas.base import Mutable, omitted
from retinue.schemas.errors import clip
from retinue.schemas.payloads.calls import Fault

LOST_ATTEMPTS = 5
LONGEST_WAIT_SECONDS = 3600
RATE_LIMIT_WAIT_SECONDS = 600

_LOGGED = 12
_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 30


def most_lost_attempts(revision: int) -> int:
    """A model request or an isolated tool cannot be what ends a worker, so it outlasts the calls that may be."""
    return LOST_ATTEMPTS if revision == 1 else 20


class Attempts(Mutable):
    """Counts the attempts of one call or turn.

    Consecutive errors and refused answers share one allowance. Lost workers have a separate one, since they
    are not the call's fault.
    """

    made: int = 0
    errors: int = 0
    refusals: int = 0
    lost: int = 0
    not_before: datetime | None = None
    limited_since: datetime | None = omitted(None)
    """When the provider began to answer with a rate limit or an overload."""
    log: list[str] = Field(default_factory=list)
    """What went wrong in the last attempts, for a person to read."""

    def note(self, error: str) -> None:
        self.log = [*self.log[1 - _LOGGED :], f"#{self.made} {clip(error, 300)}"]

    def succeeded(self) -> None:
        """Clear the count of errors, after a reply that moved the work on."""
        self.errors = self.lost = 0

    def retry_after_fault(
        self, fault: Fault, retries: int, now: datetime, jitter: float, most_lost: int
    ) -> bool:
        """Count a fault, and say whether another attempt is due. `jitter` is between 0 and 1."""
        if fault.kind == "lost":
            self.lost += 1
            return self.lost < most_lost
        self.errors += 1
        asked = fault.retry_after or 0
        heals = fault.kind in ("transient", "timeout") and asked <= LONGEST_WAIT_SECONDS
        if not heals or self.errors + self.refusals > retries:
            return False
        backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** min(self.errors - 1, 16), _LONGEST_BACKOFF_SECONDS)
        self.not_before = now + timedelta(seconds=max(backoff, asked) + backoff * jitter / 2)
        return True

    def wait_out_limit(self, fault: Fault, longest_seconds: float, now: datetime, jitter: float) -> bool:
        """Schedule an attempt after a rate limit, which uses no retry. Says whether the wait may go on."""
        self.limited_since = self.limited_since or now
        waited = (now - self.limited_since).total_seconds()
        backoff = min(max(waited / 2, 1), _LONGEST_BACKOFF_SECONDS)
        pause = max(backoff, fault.retry_after or 0) + backoff * jitter / 2
        if waited + pause > longest_seconds:
            return False
        self.not_before = now + timedelta(seconds=pause)
        return True

    def retry_after_refusal(self, retries: int) -> bool:
        self.refusals += 1
        return self.errors + self.refusals <= retries

    def renewed(self) -> "Attempts":
        """A copy with a fresh allowance of retries. The numbering of attempts continues."""
        return Attempts(made=self.made, log=self.log)


def next_poll_time(
    since: datetime, now: datetime, longest_seconds: float, jitter: float, slowness: float = 1
) -> datetime:
    """When to poll next for something that sends no signal. The interval grows with the wait so far."""
    pause = min(max((now - since).total_seconds() / 4, 0.5) * slowness, longest_seconds)
    return now + timedelta(seconds=pause * (1 - jitter / 4))

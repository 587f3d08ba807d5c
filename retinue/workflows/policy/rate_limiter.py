"""Shares one server's caps on rate and concurrency among workers."""

from pydantic import Field

from retinue.schemas.base import Mutable
from retinue.schemas.payloads.coordination import Claim

# A worker with calls running claims every few seconds. One that has gone silent has died, calls and all.
_SILENT_SECONDS = 15
_STILL_WAITING_SECONDS = 2


class WorkerUsage(Mutable):
    running: int
    waiting_since: float | None
    seen: float


class RateLimiter(Mutable):
    """The recent starts and the running calls of one server. Times are seconds since the epoch."""

    starts: list[tuple[float, int]] = Field(default_factory=list)
    workers: dict[str, WorkerUsage] = Field(default_factory=dict)

    def admit(self, claim: Claim, now: float) -> int:
        """How many of a worker's waiting calls may start now."""
        # A call starts a moment after it is admitted, so each window is taken a little longer.
        windows = [(count, seconds * 1.02 + 0.25) for count, seconds in claim.caps.rates]
        self.starts = [start for start in self.starts if any(now - start[0] < span for _, span in windows)]
        others = {
            name: other
            for name, other in self.workers.items()
            if name != claim.worker and now - other.seen < _SILENT_SECONDS
        }
        rooms = [count - sum(n for at, n in self.starts if now - at < span) for count, span in windows]
        if claim.caps.concurrency is not None:
            rooms.append(claim.caps.concurrency - claim.running - sum(it.running for it in others.values()))

        since = now - claim.waited_seconds
        ahead = sum(
            it.waiting_since is not None
            and it.waiting_since < since
            and now - it.seen < _STILL_WAITING_SECONDS
            for it in others.values()
        )
        admitted = max(min([claim.waiting, *(room - ahead for room in rooms)]), 0)
        if admitted and windows:
            self.starts.append((now, admitted))
        waiting_since = None if admitted == claim.waiting else now if admitted else since
        self.workers = others | {
            claim.worker: WorkerUsage(running=claim.running + admitted, waiting_since=waiting_since, seen=now)
        }
        return admitted

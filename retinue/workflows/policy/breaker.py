"""The transitions of an agent's circuit breaker: ok, paused until a probe succeeds, or frozen."""

from datetime import datetime, timedelta

from retinue.schemas.payloads.breaker import Breaker, Health
from retinue.schemas.team_file.agent import BreakerSettings


def start_probe(breaker: Breaker, caller: str, seconds: float, now: datetime) -> None:
    """Let one caller make a trial request after a pause. If it never reports, another may after `seconds`."""
    if breaker.probe_is_due(caller, now):
        breaker.probe, breaker.probe_until = caller, now + timedelta(seconds=seconds)


def record_outcome(
    breaker: Breaker,
    caller: str,
    attempt: str,
    health: Health,
    said: str,
    settings: BreakerSettings,
    now: datetime,
) -> None:
    if breaker.frozen:
        return
    if health == "broken":
        breaker.frozen, breaker.tripped_by, breaker.reason = (
            True,
            attempt,
            f"it reported an error state: {said}",
        )
    elif breaker.paused_until is not None and caller != breaker.probe:
        return  # This request was in flight before the pause.
    elif health == "ok":
        _reset(breaker)
    else:
        streak = breaker.refusals if health == "refusal" else breaker.errors
        if breaker.paused_until is None and attempt not in streak:
            streak.append(attempt)
        limit = settings.refusals if health == "refusal" else settings.errors
        if breaker.paused_until is not None or (limit is not None and len(streak) >= limit):
            cause = "its probe failed" if breaker.probe else f"{len(streak)} {health}s in a row"
            breaker.paused_until = now + timedelta(seconds=settings.pause)
            breaker.probe, breaker.probe_until = "", None
            breaker.tripped_by, breaker.reason = attempt, f"{cause}: {said}"


def _reset(breaker: Breaker) -> None:
    breaker.refusals, breaker.errors, breaker.frozen = [], [], False
    breaker.paused_until = breaker.probe_until = None
    breaker.probe = breaker.tripped_by = breaker.reason = ""

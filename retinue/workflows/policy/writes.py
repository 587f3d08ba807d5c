"""Decides whether a tool call runs, is answered with an earlier result, needs a person, or is in doubt."""

from dataclasses import dataclass
from typing import Any, Literal

from retinue.schemas.payloads.calls import Fault
from retinue.schemas.payloads.journal import Found, WriteSummary
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.values.value import Value, as_text, digest

Verdict = Literal["remind", "reuse", "declined", "ask", "skip", "in_doubt", "run"]


@dataclass(frozen=True)
class Situation:
    """All that bears on one call.

    An agent's call is decided twice: by the first four fields when the agent asks, and then, like the call
    of a `tool` step, by the rest before each attempt.
    """

    times_made: int = 0
    """How often the journal has this very write, for the agent's turn and for the work that it took over."""
    times_asked: int = 0
    """How often the agent has been given this write's result since its answer was last refused."""
    may_have_forgotten: bool = False
    """The agent's transcript has been summarised since it last asked for this write."""
    was_declined: bool = False

    needs_approval: bool = False
    """By the tool's declaration, the grant's condition, or the rules for forks."""
    is_repeat: bool = False
    """An earlier try at this work has made the same call, or one `approval` step would cover both."""
    is_approved: bool = False
    is_dry: bool = False
    is_idempotent: bool = False
    """Repeating the call under its key does no harm. That is so for a read too."""
    may_have_acted: bool = False
    """An earlier try at this work, or the run before a reset, may have made the call."""
    is_cleared: bool = False
    """A person has since found that the call has not acted."""


def decide_call(situation: Situation) -> Verdict:
    if situation.times_asked and situation.may_have_forgotten:
        return "remind"
    if situation.times_asked < situation.times_made:
        return "reuse"
    if situation.was_declined:
        return "declined"
    if (situation.needs_approval or situation.is_repeat) and not situation.is_approved:
        return "ask"
    if situation.is_dry:
        return "skip"
    if situation.may_have_acted and not (situation.is_idempotent or situation.is_cleared):
        return "in_doubt"
    return "run"


def reusable(spec: ToolSpec, found: Found) -> list[WriteSummary]:
    """One write for each time that the call has been made with this very tool."""
    declaration = declaration_of(spec)
    made = [write for write in found.writes if write.was_made and write.declaration == declaration]
    return made + made[-1:] * found.more


@dataclass(frozen=True)
class Precedent:
    """How a call stands to the same call in other pieces of work."""

    is_repeat: bool
    doubtful_key: str | None
    """The key of an earlier call that may or may not have acted. This call takes its place."""


def precedent_of(others: list[WriteSummary], own: list[WriteSummary]) -> Precedent:
    """`others` has the same call in earlier tries and sibling subtasks, and `own` in this piece of work."""
    settled = {write.key for write in [*others, *own] if write.outcome != "in_doubt"}
    doubtful = [write.key for write in others if write.key not in settled]
    if doubtful:
        return Precedent(is_repeat=False, doubtful_key=doubtful[0])
    return Precedent(is_repeat=bool(others), doubtful_key=None)


def declaration_of(spec: ToolSpec) -> str:
    return digest(spec.description, spec.effect, spec.parameters, spec.returns)[:12]


def leaves_in_doubt(spec: ToolSpec, fault: Fault) -> bool:
    """Whether nobody knows if a failed attempt acted, so that only a person may have it tried again."""
    return spec.effect == "write" and fault.may_have_acted and not fault.completed


def signature_of(spec: ToolSpec, normalized: Value) -> str:
    return digest(spec.name, _normalize_numbers(normalized.shown))[:24]


def _normalize_numbers(data: Any) -> Any:
    """Give numbers one spelling, since an untyped parameter gets whatever the model wrote: 5, 5.0 or "5"."""
    if isinstance(data, dict):
        return {key: _normalize_numbers(part) for key, part in data.items()}
    if isinstance(data, list):
        return [_normalize_numbers(part) for part in data]
    return as_text(data).removesuffix(".0") if isinstance(data, int | float) else data

"""Decides whether a tool call runs, is answered with an earlier result, needs a person, or is in doubt."""

from dataclasses import dataclass
from typing import Any, Literal

from retinue.schemas.payloads.calls import Fault
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.value import Value, as_text, digest

Verdict = Literal["remind", "reuse", "declined", "ask", "skip", "in_doubt", "run"]


@dataclass(frozen=True)
class Situation:
    """All that bears on one call. The first four fields concern only an agent's calls."""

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
    """The journal has the same write, from an earlier try at a sub-team's work or under the same approval."""
    is_approved: bool = False
    is_dry: bool = False
    may_repeat_an_abandoned_run: bool = False
    """The call is a `write`, the workflow was reset, and nobody has since found that the call has not acted."""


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
    return "in_doubt" if situation.may_repeat_an_abandoned_run else "run"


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

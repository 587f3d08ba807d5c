"""Works out from the ledger what an original and its forks have changed, so that no fork repeats it unasked."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from retinue.schemas.payloads.effects import Effects

_BEFORE = "(before the fork)"


@dataclass(frozen=True)
class EarlierActs:
    subjects: set[str]
    """The tools that have acted or may have, and the `publish` steps that have sent."""
    effects: Effects
    unended: list[str]
    """The forks whose end the ledger lacks. They may yet do anything."""


@dataclass
class _Attempt:
    tool: str
    key: str
    id: tuple[str, int]
    has_acted: bool | None = None
    """None until it is known, and so for good if the attempt never reported."""
    may_be_done_by_hand: bool = False


def earlier_acts(events: Iterable[dict[str, Any]]) -> EarlierActs:
    """`events` are the rows of `queries.acts_of_family`."""
    steps: defaultdict[tuple[str, str], list[_Attempt]] = defaultdict(list)
    subjects, unended = set(), {}
    for event in events:
        attempts = steps[event["task_id"], event["path"]]
        match event["kind"]:
            case "task_started":
                unended[event["task_id"]] = event["trace_id"]
            case "task_ended":
                unended.pop(event["task_id"], None)
            case "step_ended":
                subjects.add(event["subject"])
            case "hold_closed":
                _note_resolution(attempts, event)
            case _:
                _note_attempt(attempts, event)
    effects = Effects()
    for attempts in steps.values():
        subjects |= {
            each.tool for each in attempts if each.has_acted is not False or each.may_be_done_by_hand
        }
        effects.add(_effects_of(attempts))
    return EarlierActs(subjects, effects, list(unended.values()))


def _note_attempt(attempts: list[_Attempt], event: dict[str, Any]) -> None:
    attempt = _Attempt(event["subject"], event["key"], (event["chain_id"], event["attempt"]))
    if event["kind"] == "tool_call" and attempt in attempts:
        attempt = next(earlier for earlier in reversed(attempts) if earlier == attempt)
    else:
        attempts.append(attempt)
    if event["outcome"] == "ok":
        attempt.has_acted = True
    # A write that may have acted is `in_doubt`. An idempotent call is an `error` whether it has or not.
    elif event["outcome"] == "error" and event["effect"] == "write":
        attempt.has_acted = False


def _note_resolution(attempts: list[_Attempt], event: dict[str, Any]) -> None:
    """A hold was closed with `resolve`, which says that its work has been done."""
    if not attempts:
        return
    if event["its_kind"] == "in_doubt":
        # The engine also resolves such a hold, when the worker reports late that nothing was done.
        attempts[-1].has_acted = attempts[-1].has_acted is not False
    elif not event["agent"]:
        attempts[-1].has_acted = True
    else:
        # It may be the agent's whole step that a person has finished, and nothing says how.
        for attempt in attempts:
            attempt.may_be_done_by_hand = True


def _effects_of(attempts: list[_Attempt]) -> Effects:
    """The effects of one step. An attempt that acts ends the doubt about those before it under its key."""
    last = {(each.tool, each.key): each for each in attempts if each.has_acted is not False}
    return Effects(
        acted=[each.tool for each in attempts if each.has_acted],
        unknown={each.tool: [_BEFORE] for each in last.values() if each.has_acted is None},
    )

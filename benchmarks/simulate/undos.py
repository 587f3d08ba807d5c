"""Checks the seventh promise, and the signals, against the logs of the tools and of the callers."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from retinue.schemas.ledger.event import Event

if TYPE_CHECKING:
    from benchmarks.simulate.checker import Record, Violation

_UNDONE_OR_NAMED = "a failed task's writes are undone once, or named"


def undo_violations(record: "Record", task: str, events: list[Event]) -> Iterator["Violation"]:
    tools, person, ending = record.tools, record.person, record.endings[task]
    # A reset leaves the abandoned run's writes to a person, and a conversation's earlier rounds stand.
    must_be_gone = ending.status != "success" and not (
        task in record.reset_tasks or record.shape.is_conversation
    )
    late = " ".join(
        event.facts for event in events if event.kind == "warning" and "acted after" in event.facts
    )
    for (tool, ref), times in list(tools.acted.items()):
        if tool not in ("pay", "refund", "unpay") or ref.split("/")[0].partition("-m")[0] != task:
            continue
        if tool == "unpay":
            if times > tools.acted["pay", ref] + person.misled[tool, ref]:
                yield _UNDONE_OR_NAMED, f"{ref} was paid {tools.acted['pay', ref]} times, and unpaid {times}"
            continue
        left = times - (tools.acted["unpay", ref] if tool == "pay" else 0) - person.misled[tool, ref]
        is_named = any(it.tool == tool and f'"{ref}"' in it.call for it in ending.meta.standing)
        if must_be_gone and left > 0 and not (is_named or f"`{tool}`" in late):
            yield _UNDONE_OR_NAMED, f"{tool} {ref} stands, and the envelope does not say so"


def signal_violations(record: "Record", task: str, events: list[Event]) -> Iterator["Violation"]:
    """Each caller sends one signal, twice."""
    if task in record.reset_tasks:
        return
    endings = Counter(event.facts.count('"signal"') for event in events if event.kind == "wait_ended")
    unused = sum("no step took it" in warning for warning in record.endings[task].meta.warnings)
    if endings[1] + unused not in ((1,) if task in record.signalled else (0, 1)):
        yield "a signal is taken once", f"{task}: taken {endings[1]} times, and unused {unused} times"

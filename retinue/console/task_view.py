"""One task's events, arranged for its page: the path through its flow, a waterfall, and its lists."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from retinue.analytics.trace import Span, tree_of
from retinue.console.rendering import moment
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.team_file.steps import Step
from retinue.teams.graph import label_of, titled_bodies

MOST_ROWS = 300

_TIMED = ("model_call", "tool_call")
_NOTED = (
    "hold",
    "refusal",
    "verdict",
    "cache",
    "warning",
    "waiting",
    "breaker",
    "delivery",
    "compaction",
    "undo",
    "signal",
)


@dataclass(frozen=True)
class Node:
    kind: str
    label: str
    status: str
    """Empty if the task has not reached this step."""
    times: int
    branches: list[tuple[str, list["Node"]]]


@dataclass(frozen=True)
class Bar:
    span: Span
    depth: int
    start: float
    width: float
    """`start` and `width` are percentages of the task's duration."""


def diagram(definition: Definition, events: list[dict[str, Any]]) -> list[tuple[str, list[Node]]]:
    """The flow, and `finally` if there is one."""
    runs: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for event in (event for event in events if event["team"] == definition.team.name):
        status = {
            "step_started": "running",
            "step_skipped": "skipped",
            "hold_opened": "waiting",
            "hold_closed": "running",
        }
        if now := status.get(event["kind"]) or (event["kind"] == "step_ended" and event["facts"]["status"]):
            runs[event["step"]][event["path"]] = now

    def nodes(steps: Sequence[Step]) -> list[Node]:
        found = []
        for step in steps:
            statuses = list(runs[step.id].values())
            worst = next(
                (
                    candidate
                    for candidate in (
                        "waiting",
                        "running",
                        "failed",
                        "rejected",
                        "cancelled",
                        "success",
                        "skipped",
                    )
                    if candidate in statuses
                ),
                "",
            )
            branches = [(title, nodes(body)) for title, body in titled_bodies(step)]
            found.append(Node(step.kind, label_of(step, definition), worst, len(statuses), branches))
        return found

    team = definition.team
    return [(title, nodes(steps)) for title, steps in (("", team.flow), ("finally", team.finally_)) if steps]


def waterfall(trace_id: str, events: list[dict[str, Any]]) -> tuple[Span, list[Bar]]:
    root, began = tree_of(trace_id, events), min(moment(event["at"]) for event in events)
    ended = datetime.now(UTC) if root.status == "running" else max(moment(event["at"]) for event in events)
    whole_ms = max((ended - began).total_seconds() * 1000, 1)

    def bars(span: Span, depth: int) -> Iterator[Bar]:
        for child in span.children:
            if (
                child.children
                or child.kind in (*_TIMED, *_NOTED)
                or child.latency_ms is not None
                or child.status in ("running", "skipped")
            ):
                at_ms = (moment(child.at) - began).total_seconds() * 1000 if child.at else 0
                length = whole_ms - at_ms if child.status in ("running", "waiting") else child.latency_ms or 0
                # A call is recorded when it ends.
                start = max(at_ms - length * (child.kind in _TIMED), 0)
                yield Bar(
                    child,
                    min(depth, 6),
                    min(100 * start / whole_ms, 99.4),
                    max(100 * length / whole_ms, 0.6) if child.at else 0,
                )
                yield from bars(child, depth + 1)

    return root, list(bars(root, 0))

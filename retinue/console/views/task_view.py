"""One task's events, arranged for its page: the path through its flow, a waterfall, its failures and its spend."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from retinue.analytics.reads.trace import Span, tree_of
from retinue.console.rendering import moment
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.team_file.steps import Step
from retinue.teams.graph import label_of, titled_bodies

_WORST_FIRST = ("failed", "rejected", "waiting", "running", "stopped", "cancelled", "success", "skipped")
_GOES_ON = {
    "step_started": "running",
    "hold_opened": "waiting",
    "hold_closed": "running",
    "waiting": "waiting",
    "wait_ended": "running",
}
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
    counts: dict[str, int]
    """How many runs of the step have each status, the worst first."""
    branches: list[tuple[str, list["Node"]]]

    @property
    def status(self) -> str:
        """Empty if the task has not reached this step."""
        return next(iter(self.counts), "")


@dataclass(frozen=True)
class Bar:
    span: Span
    depth: int
    start: float
    width: float
    """`start` and `width` are percentages of the task's duration."""


def diagram(
    definition: Definition, events: list[dict[str, Any]], *, has_ended: bool
) -> list[tuple[str, list[Node]]]:
    """The flow, and `finally` if there is one."""
    runs: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for event in (event for event in events if event["team"] == definition.team.name):
        # A hold of a function's call has a path of its own, and belongs to the function's step.
        if event["kind"] not in ("step_started", "step_skipped") and event["path"] not in runs[event["step"]]:
            continue
        status = _GOES_ON | {"step_skipped": "skipped"}
        if event["kind"] == "waiting" and "wait_id" not in event["facts"]:
            continue  # No event says when such a wait ends.
        if now := status.get(event["kind"]) or (event["kind"] == "step_ended" and event["facts"]["status"]):
            runs[event["step"]][event["path"]] = "stopped" if has_ended and event["kind"] in _GOES_ON else now

    def nodes(steps: Sequence[Step]) -> list[Node]:
        found = []
        for step in steps:
            counts = Counter(runs[step.id].values())
            ordered = {status: counts[status] for status in _WORST_FIRST if counts[status]}
            branches = [(title, nodes(body)) for title, body in titled_bodies(step)]
            found.append(Node(step.kind, label_of(step, definition), ordered, branches))
        return found

    team = definition.team
    return [(title, nodes(steps)) for title, steps in (("", team.flow), ("finally", team.finally_)) if steps]


def waterfall(trace_id: str, events: list[dict[str, Any]], *, has_ended: bool) -> tuple[Span, list[Bar]]:
    root = tree_of(trace_id, events, has_ended=has_ended)
    began = min(moment(event["at"]) for event in events)
    ended = datetime.now(UTC) if root.status == "running" else max(moment(event["at"]) for event in events)
    whole_ms = max((ended - began).total_seconds() * 1000, 1)

    def bars(span: Span, depth: int) -> Iterator[Bar]:
        for child in _in_order(span):
            if (
                child.children
                or child.kind in (*_TIMED, *_NOTED)
                or child.latency_ms is not None
                or child.status in ("running", "waiting", "skipped", "stopped")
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


def _in_order(span: Span) -> list[Span]:
    """Failed items come first, and so do a conversation's newest rounds.

    Each call of a function is an item, and is shown without that level.
    """
    if (span.kind, span.name) == ("step", "round"):
        return span.children[::-1]
    if span.kind == "run":
        return [it for child in span.children for it in (child.children if child.kind == "item" else [child])]
    return sorted(span.children, key=lambda child: not (child.kind == "item" and child.status == "failed"))


def failures_in(span: Span, path: str = "") -> list[tuple[str, Span]]:
    """The path and the span of each step that has failed of itself, and not because a step within it has."""
    inner = [
        failure
        for child in span.children
        for failure in failures_in(
            child, path + child.name if child.kind == "item" else f"{path}/{child.name}"
        )
    ]
    is_step = span.kind not in ("task", "item", "verdict", "notice", "delivery")
    return inner or ([(path.removeprefix("/"), span)] if is_step and span.status == "failed" else [])


def spend_in(events: list[dict[str, Any]]) -> dict[str, Any]:
    calls = [event["facts"] for event in events if event["kind"] == "model_call"]
    return {
        "tokens": sum(call["input_tokens"] + call["output_tokens"] for call in calls),
        "usd": sum(call["cost_usd"] or 0 for call in calls),
        "unpriced": sum(call["cost_usd"] is None for call in calls),
        "estimates": sum(call["estimated"] for call in calls),
    }

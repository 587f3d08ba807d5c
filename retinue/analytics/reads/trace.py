"""Arranges a task's events as a tree of spans."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from retinue.schemas.errors import clip
from retinue.schemas.secrets import SECRETS_SENT
from retinue.schemas.undo import GONE
from retinue.schemas.values.value import as_text


@dataclass
class Span:
    """A task, a step, or one thing that happened inside a step."""

    kind: str
    name: str
    status: str = "running"
    at: str = ""
    latency_ms: int | None = None
    tokens: int | None = None
    cost_usd: float | None = None
    estimated: bool = False
    detail: str = ""
    children: list["Span"] = field(default_factory=list)
    secrets_sent: bool = False
    """It is a model call that was sent the real value of something masked."""
    worker: str = ""
    """The agent or the sub-team that does a step, if the step has another name."""
    unpriced_calls: int = 0
    """The model calls within it that `cost_usd` leaves out."""
    event: str = ""
    """The name of the event that it shows. A step has that of its end."""

    def walk(self) -> Iterator["Span"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def apply_facts(self, facts: dict[str, Any]) -> "Span":
        self.status = facts.get("reused") or facts.get("status") or facts.get("outcome") or ""
        self.latency_ms, self.cost_usd = facts.get("latency_ms"), facts.get("cost_usd")
        self.estimated = facts.get("estimated", False)
        if "input_tokens" in facts:
            self.tokens = facts["input_tokens"] + facts["output_tokens"]
        self.secrets_sent = facts.get("secrets_sent", False)
        error = ": ".join(filter(None, [facts.get("error_code"), facts.get("error")]))
        self.detail = "; ".join(filter(None, [error, SECRETS_SENT if self.secrets_sent else ""]))
        return self


def tree_of(trace_id: str, events: list[dict[str, Any]], *, has_ended: bool = False) -> Span:
    """`has_ended` says that Temporal has closed the task, which the ledger may not show yet."""
    root = Span("task", f"{events[0]['team']} {trace_id}", at=events[0]["at"])
    spans = {"": root}

    def span_at(path: str) -> Span:
        """Find or create the span at a path.

        An item of a `for_each` has no event of its own, and events may arrive out of order.
        """
        if path not in spans:
            numbered = re.fullmatch(r"(.*)(\[\d+])", path)
            parent, name = numbered.groups() if numbered else path.rpartition("/")[::2]
            spans[path] = Span("item" if numbered else "step", name, status="" if numbered else "running")
            span_at(parent).children.append(spans[path])
        return spans[path]

    for event in events:
        span, facts = span_at(event["path"]), event["facts"]
        if "wait_id" in facts and span.status in ("running", "waiting"):
            span.status = "waiting" if event["kind"] == "waiting" else "running"
        match event["kind"]:
            case "step_started":
                span.kind, span.at, span.status = facts["kind"], event["at"], "running"
                is_named = span.name == event["agent"] or span.name.startswith(f"({event['agent']} #")
                span.worker = "" if is_named else event["agent"]
            case "team_started":
                span.worker = event["team"] if event["team"] != span.name else ""
            case "step_skipped":
                span.kind, span.at, span.status = facts["kind"], event["at"], "skipped"
                span.detail = span.detail or f"when: {facts['when']}"
            case "decision" if facts["key"] == "when" and not facts["holds"]:
                span.detail = event["reason"]
            case "task_started" if facts.get("fork_of"):
                span.children.append(
                    Span("fork", "fork", "", at=event["at"], detail=f"of {facts['fork_of']}")
                )
            case "round_started":
                span.at, span.status, span_at("round").status = event["at"], "running", ""
            case "step_ended" | "task_ended" | "round_ended":
                span.apply_facts(facts).event = event["name"]
            case "task_started" if facts.get("undo_of"):
                span.children.append(
                    Span("undo", "undo", "", at=event["at"], detail=f"of {facts['undo_of']}")
                )
            case "undo":
                span.kind, span.name, span.at = (
                    "undo",
                    f"undo {_describe_call(facts)}",
                    span.at or event["at"],
                )
                span.status = "standing" if facts["outcome"] not in GONE else facts["outcome"]
                span.detail = f"at {facts['write_path']}: {facts['reason']}"
            case "hold_closed":
                for hold in (child for child in span.children if child.name == f"hold {facts['hold_id']}"):
                    waited = datetime.fromisoformat(event["at"]) - datetime.fromisoformat(hold.at)
                    hold.status, hold.latency_ms = facts["decision"], round(waited.total_seconds() * 1000)
                    hold.detail = ": ".join(
                        filter(None, [f"{facts['kind']}, by {facts['by']}", facts.get("note")])
                    )
            case _ if leaf := _leaf(event):
                leaf.at, leaf.event = event["at"], event["name"]
                span.children.append(leaf)
    _sum_up(root, has_ended=has_ended or root.status != "running")
    return root


def _sum_up(span: Span, *, has_ended: bool) -> None:
    """Give each span what it owes to those within it. A terminated task has left its steps without an end."""
    if has_ended and span.status in ("running", "waiting"):
        span.status = "stopped"
    for child in span.children:
        _sum_up(child, has_ended=has_ended)
    if span.kind == "model_call":
        span.unpriced_calls = int(span.cost_usd is None)
    else:
        span.unpriced_calls = sum(child.unpriced_calls for child in span.children)
        span.estimated = any(child.estimated for child in span.children)
    if span.kind == "item" and any(child.status == "failed" for child in span.children):
        span.status = "failed"


def _describe_call(facts: dict[str, Any]) -> str:
    arguments = facts["arguments"]
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{name}={clip(as_text(value), 40)}" for name, value in arguments.items())
    return f"{facts['tool']}({clip(as_text(arguments), 120)})"


def _describe_compaction(facts: dict[str, Any]) -> str:
    if "images_hidden" in facts:
        return f"the {facts['images_hidden']} oldest images are no longer shown"
    return (
        f"from about {facts['tokens_before']:,} tokens to {facts['tokens_after']:,}: "
        f"{facts['results_shortened']} results shortened, {facts['messages_summarised']} messages summarised"
    )


def _leaf(event: dict[str, Any]) -> Span | None:
    facts = event["facts"]
    match event["kind"]:
        case "model_call":
            purpose = f", for a {facts['purpose']}" if "purpose" in facts else ""
            return Span("model_call", f"{facts['provider']}:{facts['model']}{purpose}").apply_facts(facts)
        case "compaction":
            return Span("compaction", "compaction", "", detail=_describe_compaction(facts))
        case "tool_call":
            span = Span("tool_call", _describe_call(facts)).apply_facts(facts)
            if "asked" in facts:
                asked = (
                    f"an approver corrected it from {_describe_call(facts | {'arguments': facts['asked']})}"
                )
                span.detail = "; ".join(filter(None, [span.detail, asked]))
            return span
        case "tool_reused":
            return Span("tool_call", _describe_call(facts), "reused", detail="answered from the earlier call")
        case "action":
            return Span("action", facts["name"], f"while {facts['state']}")
        case "anchor":
            return Span("anchor", facts["id"], "")
        case "tool_skipped":
            return Span("tool_call", _describe_call(facts), "skipped", detail="a dry run")
        case "decision" if facts["condition"] != "true" and not (facts["key"] == "checks" and facts["holds"]):
            name = f"{facts['key']} {clip(facts['condition'], 120)}"
            return Span("decision", name, "true" if facts["holds"] else "false", detail=event["reason"])
        case "cache_hit":
            saved = f", saving {facts['saved_tokens']:,} tokens" if facts.get("saved_tokens") else ""
            return Span(
                "cache", "cache", "reused", detail=f"{facts['match']}, from {facts['source_trace_id']}{saved}"
            )
        case "answer_refused":
            return Span("refusal", "answer", "refused", detail=event["reason"])
        case "verdict":
            status = "passed" if facts["passed"] else "failed"
            return Span("verdict", f"{facts['kind']} {facts['judge']}", status, detail=event["reason"])
        case "delivery":
            detail = " ".join(
                filter(None, [facts["receiver_trace_id"] or facts["receiver"], facts["detail"]])
            )
            return Span("delivery", f"message on {facts['topic']}", facts["outcome"], detail=detail)
        case "waiting":
            return Span("waiting", "waited", "", detail=facts["why"])
        case "signal":
            return Span(
                "signal", f"signal {facts['name']}", "", detail=facts["key"] and f"key {facts['key']}"
            )
        case "hold_opened":
            return Span("hold", f"hold {facts['hold_id']}", "waiting", detail=facts["kind"])
        case "breaker_tripped":
            return Span("breaker", "breaker", facts["state"], detail=facts["reason"])
        case "notice":
            name = f"notice by {facts['service'] or '?'}"
            return Span("notice", name, facts["outcome"], detail=facts["error"] or "")
        case "attribution" if facts["action"] != "retry":
            return Span("attribution", "cause", "", detail=f"{facts['cause']}, so: {facts['action']}")
        case "warning":
            return Span("warning", "warning", "", detail=facts["message"])
        case "task_reset":
            return Span("reset", "reset", "", detail=f"from event {facts['from_seq']}")
    return None

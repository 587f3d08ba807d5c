"""Spans and metrics. Both are made from the events that a worker inserts, so a replay adds none."""

import hashlib
import os
import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import orjson
from temporalio.common import MetricMeter

from retinue.schemas.errors import RetinueError
from retinue.schemas.ledger.event import Event

_SPANS = ("task_ended", "step_ended", "model_call", "tool_call")
_USAGE = {
    "usage.input_tokens": "input_tokens",
    "usage.output_tokens": "output_tokens",
    "usage.cache_read.input_tokens": "cached_tokens",
    "usage.cache_creation.input_tokens": "cache_write_tokens",
    "usage.reasoning.output_tokens": "reasoning_tokens",
}


class Telemetry:
    def __init__(self, meter: MetricMeter | None) -> None:
        self._metrics = meter and _Metrics(meter)
        self._spans = _Spans() if _wants_spans() else None

    def observe(self, events: Sequence[Event]) -> None:
        for event in events if self._metrics or self._spans else ():
            facts = orjson.loads(event.facts)
            if self._metrics:
                self._metrics.count(event, facts)
            if self._spans and event.kind in _SPANS:
                self._spans.send(event, facts)

    def close(self) -> None:
        if self._spans:
            self._spans.processor.shutdown()  # type: ignore[no-untyped-call]


def _wants_spans() -> bool:
    """Whether OpenTelemetry's own variables ask for spans."""

    def variable(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    is_off = variable("SDK_DISABLED") == "true" or variable("TRACES_EXPORTER") == "none"
    return not is_off and bool(
        variable("EXPORTER_OTLP_ENDPOINT") or variable("EXPORTER_OTLP_TRACES_ENDPOINT")
    )


class _Metrics:
    def __init__(self, meter: MetricMeter) -> None:
        names = ["tasks", "model_calls", "tool_calls", "holds", "cache_hits", "tokens", "cost_microusd"]
        self._counters = {name: meter.create_counter(f"retinue_{name}_total") for name in names}
        self._latency = {
            name: meter.create_histogram(f"retinue_{name}_latency_ms")
            for name in ("task", "model_call", "tool_call")
        }

    def count(self, event: Event, facts: dict[str, Any]) -> None:
        def add(name: str, amount: int, *keys: str, **more: str) -> None:
            self._counters[name].add(amount, labels | {key: facts[key] for key in keys} | more)

        labels = {"team": event.team} | ({"agent": event.agent} if event.kind == "model_call" else {})
        match event.kind:
            case "task_ended":
                add("tasks", 1, "status")
            case "model_call":
                add("model_calls", 1, "model", "outcome")
                add("tokens", facts["input_tokens"], "model", direction="input")
                add("tokens", facts["output_tokens"], "model", direction="output")
                add("cost_microusd", round((facts["cost_usd"] or 0) * 1e6), "model")
            case "tool_call":
                # A model can make up a tool's name, which must not become a label.
                add("tool_calls", 1, "outcome", tool=facts["tool"] if "effect" in facts else "")
            case "hold_opened":
                add("holds", 1, "kind")
            case "cache_hit":
                add("cache_hits", 1, "cache")
        if (latency := self._latency.get(event.kind.removesuffix("_ended"))) and "latency_ms" in facts:
            latency.record(max(facts["latency_ms"], 0), labels)


class _Spans:
    def __init__(self) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise RetinueError(
                "OTEL_EXPORTER_OTLP_ENDPOINT is set, so install the extra: retinue[otel]"
            ) from None
        self.processor = BatchSpanProcessor(OTLPSpanExporter())
        self._resource = Resource.create({"service.name": "retinue"}).merge(OTELResourceDetector().detect())

    def send(self, event: Event, facts: dict[str, Any]) -> None:
        from opentelemetry import trace
        from opentelemetry.sdk.trace import ReadableSpan

        def context(name: str) -> trace.SpanContext:
            span_id = int(hashlib.sha256(f"{event.task_id} {name}".encode()).hexdigest()[:16], 16)
            return trace.SpanContext(
                int(event.task_id.replace("-", ""), 16), span_id, False, trace.TraceFlags(1)
            )

        is_call = event.kind.endswith("_call")
        name, attributes = _name_and_attributes(event, facts)
        failed = (facts.get("status") or facts.get("outcome")) not in ("success", "ok")
        attributes |= (
            {"error.type": facts.get("error_code") or facts.get("status") or facts["outcome"]}
            if failed
            else {}
        )
        attributes |= {
            "gen_ai.conversation.id": event.trace_id,
            "retinue.team": event.team,
            "retinue.tenant": event.tenant,
        }
        began = event.at - timedelta(milliseconds=facts.get("latency_ms", 0))
        self.processor.on_end(
            ReadableSpan(
                name,
                context(event.hash if is_call else event.path),
                None
                if event.kind == "task_ended"
                else context(event.path if is_call else _parent_path(event.path)),
                self._resource,
                {key: value for key, value in attributes.items() if value is not None},
                kind=trace.SpanKind.CLIENT if event.kind == "model_call" else trace.SpanKind.INTERNAL,
                status=trace.Status(trace.StatusCode.ERROR if failed else trace.StatusCode.UNSET),
                start_time=round(began.timestamp() * 1e6) * 1000,
                end_time=round(event.at.timestamp() * 1e6) * 1000,
            )
        )


def _parent_path(path: str) -> str:
    """The path of the step that contains this one. An item or a round has no span."""
    outer = path.rpartition("/")[0]
    return "" if outer.startswith("round[") and "/" not in outer else re.sub(r"\[\d+]$", "", outer)


def _name_and_attributes(event: Event, facts: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if event.kind == "step_ended" and not event.agent:
        return f"{facts['kind']} {event.step}", {"retinue.path": event.path}
    known: dict[str, tuple[str, Any, dict[str, Any]]] = {
        "task_ended": ("invoke_workflow", event.team, {"workflow.name": event.team}),
        "step_ended": ("invoke_agent", event.agent, {}),
        "tool_call": ("execute_tool", facts.get("tool"), {"tool.name": facts.get("tool")}),
        "model_call": (
            "chat",
            facts.get("model"),
            {"provider.name": facts.get("provider"), "request.model": facts.get("model")}
            | {name: facts.get(fact) for name, fact in _USAGE.items()},
        ),
    }
    operation, subject, attributes = known[event.kind]
    attributes |= {"operation.name": operation, "agent.name": event.agent or None}
    own = {"retinue.path": event.path or None, "retinue.cost_usd": facts.get("cost_usd")}
    return f"{operation} {subject}", {f"gen_ai.{key}": value for key, value in attributes.items()} | own

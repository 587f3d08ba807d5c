"""Puts together what each of a task's model calls was shown, and what it said."""

from typing import Any

from retinue.analytics import queries
from retinue.analytics.database import Database
from retinue.schemas.event import name_of
from retinue.schemas.value import as_text

EXPIRED = "[expired]"


async def prompts(database: Database, trace_id: str, step: str | None = None) -> list[dict[str, Any]]:
    """A row for each request, in order. `step` is an id or a path."""
    events = await queries.with_payloads(database, trace_id, ["step_started", "model_call"])
    texts: dict[str, str] = {}
    inputs: dict[str, str] = {}
    rows = []
    for event in events:
        payload, facts = event["payload"], event["facts"]
        if event["kind"] == "step_started":
            inputs[event["path"]] = as_text(payload["input"]) if "input" in payload else EXPIRED
            continue
        texts |= {name_of(text): text for text in [*payload.get("texts", ()), payload.get("text", "")]}
        if step in (None, event["step"], event["path"]):
            messages = [
                {"role": "user", "text": inputs.get(event["path"], EXPIRED)}
                if role == "input"
                else {"role": role, "text": "\n".join(texts.get(name, EXPIRED) for name in names)}
                for role, *names in payload.get("prompt", ())
            ]
            said = [payload.get("text"), *(texts.get(name, EXPIRED) for name in payload.get("said", ()))]
            rows.append(
                {name: event[name] for name in ("path", "agent", "at")}
                | {name: facts.get(name) for name in ("attempt", "model", "outcome", "error")}
                | {"prompt": messages, "reply": "\n".join(filter(None, said)) if payload else EXPIRED}
            )
    return rows

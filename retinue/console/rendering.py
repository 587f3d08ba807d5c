"""Renders the templates. Every value is escaped, and no template marks one as safe."""

from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

import orjson
from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from retinue.display import ACTIVE, usd
from retinue.schemas.errors import clip
from retinue.schemas.value import as_text

_TONES = {
    "good": [
        "success",
        "ok",
        "approve",
        "resolve",
        "retry",
        "answer",
        "passed",
        "sent",
        "started",
        "true",
        "undone",
    ],
    "busy": ["running", "approval", "question", "chat"],
    "warn": [
        "waiting",
        "budget",
        "paused",
        "rejected",
        "reject",
        "refused",
        "denied",
        "timeout",
        "blocked",
        "standing",
    ],
    "bad": ["failed", "failure", "error", "in_doubt", "frozen", "lost"],
}


def moment(at: str | datetime) -> datetime:
    return at if isinstance(at, datetime) else datetime.fromisoformat(at).replace(tzinfo=UTC)


def _duration(ms: float | None) -> str:
    if ms is None:
        return ""
    for size, unit in ((86_400_000, "d"), (3_600_000, "h"), (60_000, "min"), (1000, "s")):
        if ms >= size:
            return f"{ms / size:.{int(ms < 10 * size)}f} {unit}".replace(".0 ", " ")
    return f"{ms:.0f} ms"


def _relative(at: str | datetime) -> str:
    ms = (datetime.now(UTC) - moment(at)).total_seconds() * 1000
    return "just now" if abs(ms) < 5000 else f"{_duration(ms)} ago" if ms > 0 else f"in {_duration(-ms)}"


def _pretty(data: Any) -> str:
    return clip(
        data if isinstance(data, str) else orjson.dumps(data, option=orjson.OPT_INDENT_2).decode(), 20_000
    )


_PAGES = Environment(
    loader=PackageLoader("retinue.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_PAGES.filters |= {
    "duration": _duration,
    "relative": _relative,
    "moment": moment,
    "usd": usd,
    "pretty": _pretty,
    "whole": lambda data: orjson.dumps(data, option=orjson.OPT_INDENT_2).decode(),
    "gist": as_text,
    "number": "{:,}".format,
    "segment": lambda text: quote(text, safe=""),
    "tone": lambda status: next((tone for tone, statuses in _TONES.items() if status in statuses), "quiet"),
}


def page(request: Request, template: str, *, status: int = 200, **values: Any) -> HTMLResponse:
    known = {
        "caller": getattr(request.state, "caller", None),
        "section": request.url.path.split("/")[1],
        "status": status,
    }
    html = _PAGES.get_template(template).render(known | values)
    return HTMLResponse(ACTIVE.sub("\ufffd", html.replace("\r", "")), status)

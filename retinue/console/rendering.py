"""Renders the templates. Every value is escaped, and no template marks one as safe."""

import json
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode

import orjson
from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from retinue.console import prose
from retinue.console.access import authenticator_of
from retinue.console.views.fields import EXPECTED
from retinue.display import ACTIVE, usd
from retinue.schemas.errors import Conflict, NotFound, Unavailable, clip
from retinue.schemas.ledger.feedback import GOOD_SCORE
from retinue.schemas.secrets import MASKED
from retinue.schemas.values import exact_json
from retinue.schemas.values.value import as_text

_OUTCOME_COOKIE = "retinue_outcome"
_REFRESH_HEADER = "Retinue-Refresh"
_STATUSES: dict[type[Exception], int] = {NotFound: 404, Conflict: 409, Unavailable: 503}
_SECTIONS = {"holds": ""} | dict.fromkeys(["event", "value", "signal", "undo", "feedback", "say"], "tasks")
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
        "good",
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
        "stopped",
    ],
    "bad": ["failed", "failure", "error", "in_doubt", "frozen", "lost", "bad"],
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


def _parsed(data: Any) -> Any:
    """A text that holds a JSON object or array is read as that. Any other text stays as it is."""
    if isinstance(data, str) and data.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return exact_json.loads_strictly(data)
    return data


def _laid_out(data: Any) -> str:
    return (
        parsed
        if isinstance(parsed := _parsed(data), str)
        else json.dumps(parsed, indent=2, ensure_ascii=False)
    )


def _stored_in(data: Any) -> list[dict[str, Any]]:
    """The references to stored values and images within some data."""
    if isinstance(data, dict) and isinstance(data.get("stored"), str) and data.keys() & {"bytes", "image"}:
        return [data]
    parts = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return [reference for part in parts for reference in _stored_in(part)]


def path_of(section: str, id: str, **query: Any) -> str:
    """The path of a page about one task or hold."""
    given = urlencode({name: value for name, value in query.items() if value})
    return f"/{section}/{quote(id, safe='')}" + (given and f"?{given}")


def with_query(request: Request, **changes: Any) -> str:
    """The path of this same page, with other parameters."""
    query = {name: value for name, value in (dict(request.query_params) | changes).items() if value}
    return f"{quote(request.scope['path'])}?{urlencode(query)}"


_PAGES = Environment(
    loader=PackageLoader("retinue.console"),
    autoescape=True,
    undefined=StrictUndefined,
)
_PAGES.filters |= {
    "duration": _duration,
    "relative": _relative,
    "moment": moment,
    "usd": usd,
    "parsed": orjson.loads,
    "laid_out": _laid_out,
    "stored_in": lambda data: _stored_in(_parsed(data)),
    "prose": prose.html,
    "plain": prose.plain,
    "sentence": prose.sentence,
    "decimal": prose.decimal,
    "gist": as_text,
    "number": "{:,}".format,
    "tone": lambda status: next((tone for tone, statuses in _TONES.items() if status in statuses), "quiet"),
}


_PAGES.globals |= {"path_of": path_of, "GOOD_SCORE": GOOD_SCORE, "MASKED": MASKED, "EXPECTED": EXPECTED}


def page(request: Request, template: str, *, status: int = 200, **values: Any) -> HTMLResponse:
    cookie = request.cookies.get(_OUTCOME_COOKIE, "")
    # A page that refreshes itself must not use up the outcome that is meant for the next one.
    takes_outcome = bool(cookie) and _REFRESH_HEADER not in request.headers
    known = {
        "caller": getattr(request.state, "caller", None),
        "section": _SECTIONS.get(first := request.url.path.split("/")[1], first),
        "status": status,
        "outcome": authenticator_of(request).links.signer(cookie, "outcome") if takes_outcome else None,
        "problem": "",
    }
    html = _PAGES.get_template(template).render(known | values)
    response = HTMLResponse(ACTIVE.sub("\ufffd", html.replace("\r", "")), status)
    if takes_outcome:
        response.delete_cookie(_OUTCOME_COOKIE)
    return response


def redirect(request: Request, path: str, outcome: str = "") -> RedirectResponse:
    """End an action. The page at `path` shows its `outcome` once."""
    response = RedirectResponse(path, 303)
    if outcome:
        signed = authenticator_of(request).links.signed(clip(outcome, 1500), int(time.time()) + 60, "outcome")
        response.set_cookie(_OUTCOME_COOKIE, signed, 60, httponly=True, samesite="lax")
    return response


def status_of(error: Exception) -> int:
    return next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 422)

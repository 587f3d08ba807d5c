"""One hold: its form, its answer, and what became of it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from cachetools import LRUCache
from fastapi import APIRouter, Depends, Form, Request, Response

from retinue.analytics.reads import overviews
from retinue.client import Client
from retinue.client.core import WORKER_WAIT_SECONDS
from retinue.console import service
from retinue.console.access import Caller, ClientDependency, authenticator_of
from retinue.console.prose import decimal
from retinue.console.rendering import page, path_of, redirect, status_of
from retinue.console.views import forms, hold_view
from retinue.console.views.fields import Field, Typed, json_in
from retinue.schemas.errors import Conflict, RetinueError, Unavailable
from retinue.schemas.hold import Decision, Hold
from retinue.schemas.values.value import digest

_NOT_TAKEN = "This hold was closed already, so your answer has changed nothing."

router = APIRouter()


@dataclass
class _Answering:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    form: str = ""
    """The digest of who has answered, and of what they had typed."""
    row: dict[str, Any] | None = None


class RecentAnswers:
    """The answers that this console has passed on. The ledger is a moment behind, and a second tap is sooner."""

    def __init__(self) -> None:
        self._known = LRUCache[str, _Answering](2000)

    def of(self, hold_id: str) -> _Answering:
        return self._known.setdefault(hold_id, _Answering())

    def get(self, hold_id: str) -> dict[str, Any] | None:
        return self._known[hold_id].row if hold_id in self._known else None


def answers_of(request: Request) -> RecentAnswers:
    answers: RecentAnswers = request.app.state.answers
    return answers


async def _reader_of_a_hold(request: Request, hold_id: str, key: str = "") -> Caller:
    """The caller of a hold's page: the holder of a link signed for this hold, or else whoever is signed in."""
    authenticator = authenticator_of(request)
    if (caller := await authenticator.link_holder(key, hold_id)) is None:
        caller = await authenticator.caller(request)
    request.state.caller = caller
    return await authenticator.admit(request, caller, "viewer" if request.method == "GET" else "approver")


HoldReader = Annotated[Caller, Depends(_reader_of_a_hold)]


@router.get("/holds/{hold_id:path}")
async def hold_page(request: Request, hold_id: str, caller: HoldReader, client: ClientDependency) -> Response:
    """Show a hold. This changes nothing, since chat programs fetch a link to preview it."""
    if (recent := answers_of(request).get(hold_id)) is None:
        with suppress(Conflict):
            return _form(request, caller, *await service.hold_and_worker(client, caller, hold_id))
    recorded = await _closed_in_the_ledger(client, caller, hold_id)
    if (closed := recorded if recorded and recorded["decision"] else recent or recorded) is None:
        return page(request, "closed.html", closed=None, is_recorded=False, task=None)
    caller.check_access(closed["tenant"], f"hold `{hold_id}`")
    return page(
        request,
        "closed.html",
        closed=closed,
        is_recorded=closed is recorded and bool(closed["decision"]),
        summary=hold_view.Summary.of(closed["summary"]),
        changes=hold_view.describe_changes(closed["arguments"]),
        task=await service.task(client, caller, closed["trace_id"], with_result=False),
    )


@router.post("/holds/{hold_id:path}")
async def answer_hold(
    request: Request,
    hold_id: str,
    caller: HoldReader,
    client: ClientDependency,
    decision: Annotated[Decision, Form()],
) -> Response:
    typed, own_page = await forms.typed_in(request), path_of("holds", hold_id, key=caller.link_key)
    answering, form = answers_of(request).of(hold_id), digest(caller.name, typed)
    async with answering.lock:
        if answering.form == form:
            return redirect(request, own_page)
        try:
            hold, has_worker = await service.hold_and_worker(client, caller, hold_id, WORKER_WAIT_SECONDS)
        except Conflict:
            return redirect(request, own_page, _NOT_TAKEN)
        try:
            if not has_worker:
                raise Unavailable(f"no worker serves the team `{hold.team}`. Answer again when one runs")
            await forms.store_uploads(request, client, typed)
            answer = await service.answer(
                client, caller, hold_id, decision, **_details(hold, decision, typed)
            )
        except RetinueError as refusal:
            return _form(request, caller, hold, has_worker, refusal, typed)
        answering.form = form
        answering.row = hold.model_dump(include={"trace_id", "tenant", "kind", "summary"}) | {
            "decision": decision,
            "decided_by": answer.by,
            # Others read this page too, and only the ledger has these values masked.
            "note": None,
            "data": "",
            "arguments": answer.arguments and ", ".join(answer.arguments),
        }
    return redirect(request, own_page)


def _details(hold: Hold, decision: Decision, typed: Typed) -> dict[str, Any]:
    """The form of release 0.1.0 had one field `data` for a whole result, and a program may still post that."""
    details: dict[str, Any] = {"note": typed.get("note", "").strip() or None}
    if len(details["note"] or "") > 4000:
        raise RetinueError("the note may have at most 4,000 characters")
    if decision == "approve":
        for unit, (field_, schema) in _top_up_fields(hold).items():
            details[unit] = forms.read_valid(field_, typed, schema)
        if typed.get("corrects"):
            details["arguments"] = hold_view.Correction(hold).read(typed)
    elif decision == "resolve" and (result := hold_view.result_field(hold)):
        if whole := typed.get("data", "").strip():
            is_text = hold.kind == "question" or result.kind == "text"
            details["data"] = whole if is_text else json_in(whole, "data")
        else:
            details["data"] = forms.read_valid(result, typed, hold.data_schema or {})
    return details


def _top_up_fields(hold: Hold) -> dict[str, tuple[Field, dict[str, Any]]]:
    schemas = {
        unit: {
            "type": "number" if unit == "usd" else "integer",
            "exclusiveMinimum": 0,
            "maximum": 10**9 if unit == "usd" else 10**15,
            "description": f"The next call needs at least {decimal(least)}.",
        }
        for unit, least in hold.top_up.items()
    }
    labels = {"usd": "Add USD", "tokens": "Add tokens"}
    return {unit: (Field.of(unit, labels[unit], schema), schema) for unit, schema in schemas.items()}


def _form(
    request: Request,
    caller: Caller,
    hold: Hold,
    has_worker: bool,
    refusal: RetinueError | None = None,
    typed: Typed | None = None,
) -> Response:
    may_answer, typed = service.may_answer(caller, hold), typed or {}
    correction = hold_view.Correction(hold if may_answer else hold.model_copy(update={"correctable": None}))
    # Only a worker has the schemas. Without one, each text that was typed keeps a control of its own.
    kept = (
        {} if has_worker else {name: it for name, it in typed.items() if name.startswith(("result", "call."))}
    )
    return page(
        request,
        "hold.html",
        status=200 if refusal is None else 503 if status_of(refusal) == 503 else 409,
        problem=f"not taken: {refusal}" if refusal else "",
        hold=hold,
        summary=hold_view.Summary.of(hold.summary),
        may_answer=may_answer,
        has_worker=has_worker,
        buttons=hold_view.buttons_of(hold),
        top_ups=[field_ for field_, _ in _top_up_fields(hold).values()],
        result=hold_view.result_field(hold) if has_worker or (hold.kind == "question" and not kept) else None,
        corrections=list(correction.fields.values()),
        is_corrected=bool(typed.get("corrects") and (kept or correction.changed(typed))),
        kept=kept,
        typed=typed if typed.get("corrects") else correction.unchanged | dict(typed),
    )


async def _closed_in_the_ledger(client: Client, caller: Caller, hold_id: str) -> dict[str, Any] | None:
    if (row := await service.closed_hold(client, caller, hold_id)) is None:
        return None
    database = await client.services.database()
    return row | {"arguments": await overviews.correction(database, row["trace_id"], hold_id)}

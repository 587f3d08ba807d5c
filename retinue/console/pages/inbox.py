"""The list of open holds."""

from typing import Annotated, get_args

from fastapi import APIRouter, Query, Request, Response

from retinue.console import service
from retinue.console.access import ClientDependency, Viewer
from retinue.console.pages.holds import answers_of
from retinue.console.rendering import page, path_of, redirect, with_query
from retinue.console.views.hold_view import Summary
from retinue.console.views.paging import Paging
from retinue.schemas.hold import Hold, HoldKind

_PAGE_ROWS = 50

router = APIRouter()


@router.get("/")
async def inbox(
    request: Request,
    caller: Viewer,
    client: ClientDependency,
    search: str = "",
    kind: str = "",
    team: str = "",
    tenant: str = "",
    mine: bool = False,
    seen: str = "",
    opens_next: Annotated[bool, Query(alias="next")] = False,
) -> Response:
    """Rows must not move under a finger. So the page asks again with `seen`, and shows only that there is more."""
    # Temporal's list is a moment behind.
    every = [
        it
        for it in await service.holds(client, caller, None, None)
        if not answers_of(request).get(it.hold_id)
    ]
    words, tenant = search.casefold().split(), tenant.strip()
    found = [
        hold
        for hold in every
        if kind in ("", hold.kind)
        and team in ("", hold.team, *hold.under)
        and tenant in ("", hold.tenant)
        and (service.may_answer(caller, hold) or not mine)
        and all(word in f"{hold.trace_id} {hold.tenant} {hold.summary}".casefold() for word in words)
    ]
    found.sort(key=lambda hold: not service.may_answer(caller, hold))
    if opens_next and found and service.may_answer(caller, found[0]):
        return redirect(request, path_of("holds", found[0].hold_id))
    return page(
        request,
        "inbox.html",
        holds=Paging(request, _PAGE_ROWS).of_all(found),
        count=len(every),
        new=sum(_stamp(hold) > seen for hold in found) if seen else 0,
        refresh=with_query(request, seen=max(map(_stamp, every), default="0"), next=None),
        own_path=with_query(request, seen=None, next=None),
        filters={"search": search, "kind": kind, "team": team, "tenant": tenant, "mine": mine},
        kinds=get_args(HoldKind),
        teams=sorted({name for hold in every for name in (hold.team, *hold.under)} | {team} - {""}),
        summary_of=Summary.of,
    )


def _stamp(hold: Hold) -> str:
    return f"{hold.opened_at:%Y%m%d%H%M%S%f}"

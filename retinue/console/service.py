"""The operations that the API and the pages share, limited to what the caller may access."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from retinue.analytics import definitions
from retinue.analytics.reads import overviews, queries
from retinue.analytics.reads.rounds import Round, rounds_of
from retinue.client import Client
from retinue.client.conversations import Conversation
from retinue.client.core import WORKER_WAIT_SECONDS
from retinue.client.errors import explaining
from retinue.client.holds import HoldHandle
from retinue.console import task_ids
from retinue.console.access import Caller
from retinue.schemas.base import NAME, Frozen, omitted
from retinue.schemas.envelope import Envelope
from retinue.schemas.errors import Conflict, NotFound, RetinueError, Unavailable, clip
from retinue.schemas.hold import Answer, Decision, Hold, task_id_of, unescape_hold_id
from retinue.schemas.signal import Wait
from retinue.schemas.team_file.definition import Definition
from retinue.teams.validation import input_refusal


class Task(Frozen):
    trace_id: str
    team: str
    tenant: str
    status: str
    """`running`, `waiting`, or how it ended."""
    result: Envelope | None = None
    """Only an operator, or the application that started the task, gets the result unmasked."""
    holds: list[Hold]
    waits: list[Wait] = omitted([])
    temporal_url: str | None = None


async def task(client: Client, caller: Caller, id: str, *, with_result: bool = True) -> Task:
    """A task's state. It comes from Temporal while Temporal has the task, since the ledger is a moment behind."""
    caller.check_owner(id)
    handle, missing = await client.task(id), f"task `{id}`"
    try:
        tenant, team = await handle.tenant(), await handle.team()
    except NotFound:
        if not (rows := await client.tasks(trace_id=id, limit=1)):
            raise NotFound(f"there is no {missing}") from None
        caller.check_access(rows[0]["tenant"], missing)
        return Task(
            **rows[0],
            holds=[],
            result=await overviews.ending(await client.services.database(), id, rows[0]["tenant"]),
        )
    caller.check_access(tenant, missing)
    known = {"trace_id": id, "team": team, "tenant": tenant, "temporal_url": handle.url}
    if await handle.is_running():
        holds, waits = await handle.holds(), await handle.waits()
        status = "waiting" if holds or waits else "running"
        return Task(**known, status=status, holds=holds if caller.has("viewer") else [], waits=waits)
    if with_result and caller.role in ("operator", "app"):
        result = await handle.result()
        return Task(**known, status=result.status, result=result, holds=[])
    with explaining(id):
        status = (await handle.ending()).status
    masked = await overviews.ending(await client.services.database(), id, tenant) if with_result else None
    return Task(**known, status=status, result=masked, holds=[])


async def start_of(client: Client, caller: Caller, id: str) -> dict[str, Any]:
    """A task's first event, for a caller who may read the task. This needs only the ledger."""
    caller.check_owner(id)
    try:
        start = await queries.start_of(await client.services.database(), id)
    except NotFound:
        raise NotFound(f"there is no task `{id}`") from None
    caller.check_access(start["tenant"], f"task `{id}`")
    return start


async def pinned_definition(client: Client, start: dict[str, Any]) -> Definition | None:
    """The definition that a task has started with, or else its team's newest."""
    database, team = await client.services.database(), start["team"]
    pinned = await definitions.find(database, team, start["facts"].get("team_version", ""))
    return pinned or await definitions.find(database, team)


async def conversation(client: Client, caller: Caller, id: str) -> Conversation:
    caller.check_owner(id)
    chat = await client.conversation(id)
    caller.check_access(await chat.tenant(), f"task `{id}`")
    return chat


async def rounds(client: Client, id: str, tenant: str) -> list[Round]:
    return await rounds_of(await client.services.database(), id, tenant)


async def served(client: Client, team: str) -> Definition | None:
    """A served team's definition, or None if only Temporal knows the team.

    An unknown team is refused, since Temporal would keep its task for ever.
    """
    is_a_name = re.fullmatch(NAME, team)
    with suppress(Unavailable):
        if is_a_name and (definition := await definitions.find(await client.services.database(), team)):
            return definition
    if not (is_a_name and await client.has_worker(team)):
        raise NotFound(f"no worker has served a team named `{clip(team, 100)}`")
    return None


async def working(client: Client, team: str) -> Definition | None:
    """As `served`, for a caller who waits for the answer. A sub-team has no worker under its own name."""
    definition = await served(client, team)
    if await client.has_worker(team, within_seconds=3):
        return definition
    raise Unavailable(f"no worker serves the team `{team}` now; start one with `retinue worker PATH`")


async def working_teams(client: Client) -> list[Definition]:
    known = await definitions.all_newest(await client.services.database())
    have_workers = await asyncio.gather(*(client.has_worker(it.team.name) for it in known))
    return [definition for definition, has_one in zip(known, have_workers, strict=True) if has_one]


@asynccontextmanager
async def needing_a_worker(remedy: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(WORKER_WAIT_SECONDS):
            yield
    except TimeoutError:
        raise Unavailable(f"no worker has answered within {WORKER_WAIT_SECONDS} s; {remedy}") from None


async def own_task(client: Client, caller: Caller, id: str, route: task_ids.Route, tenant: str) -> Task:
    """A task that this token has started by a route, for this tenant. A model may have chosen the id."""
    if task_ids.is_of(caller.name, id, route) and (found := await task(client, caller, id)).tenant == tenant:
        return found
    raise NotFound(f"there is no task `{clip(id, 200)}`")


async def check_input(definition: Definition | None, input: Any) -> None:
    if definition and (refusal := await asyncio.to_thread(input_refusal, definition.team, input)):
        raise RetinueError(refusal)


async def holds(client: Client, caller: Caller, team: str | None, tenant: str | None) -> list[Hold]:
    return [hold for hold in await client.holds(team=team, tenant=tenant) if caller.can_access(hold.tenant)]


async def hold(client: Client, caller: Caller, hold_id: str) -> Hold:
    """An open hold. Only someone who may answer it gets its arguments, which are not masked."""
    return (await hold_and_worker(client, caller, hold_id))[0]


async def hold_and_worker(
    client: Client, caller: Caller, hold_id: str, seconds: float = 4
) -> tuple[Hold, bool]:
    """Also whether a worker has answered in time. If none has, the hold lacks its arguments and its schemas."""
    await _check_hold(client, caller, hold_id)
    listed, whole = await (await HoldHandle.of(client.services, hold_id)).read_both(seconds)
    caller.check_access(listed.tenant, f"hold `{hold_id}`")
    found = whole or listed
    return found if may_answer(caller, found) else found.model_copy(update={"arguments": None}), bool(whole)


def may_answer(caller: Caller, hold: Hold) -> bool:
    return caller.has("approver") and hold.asks(caller.name)


async def answer(client: Client, caller: Caller, hold_id: str, decision: Decision, **details: Any) -> Answer:
    await _check_hold(client, caller, hold_id)
    # The caller of an MCP tool is a model, and it may know its token. A sub-team's id goes on from its task's.
    if any(
        task_ids.is_of(caller.name, hold_id[: end.start()], "mcp") for end in re.finditer("[.:]", hold_id)
    ):
        raise Conflict("this token has started the task through MCP, so another has to answer its holds")
    return await client.answer(hold_id, decision, by=caller.name, **details)


async def closed_hold(client: Client, caller: Caller, hold_id: str) -> dict[str, Any] | None:
    """A closed hold's row in the ledger, or None if that has not arrived."""
    with suppress(Unavailable):
        for row in await overviews.hold(await client.services.database(), hold_id):
            caller.check_access(row["tenant"], f"hold `{hold_id}`")
            return row
    return None


async def _check_hold(client: Client, caller: Caller, hold_id: str) -> None:
    task_id = unescape_hold_id(task_id_of(hold_id) or hold_id)
    try:
        caller.check_access(await (await client.task(task_id)).tenant(), "hold")
    except NotFound:
        raise NotFound(f"there is no hold `{hold_id}`") from None

"""Reads and changes the routes, and works out which teams receive a message."""

import asyncio
from datetime import datetime
from typing import Any

from temporalio import activity
from temporalio.client import Client

from retinue import clock
from retinue.activities.heartbeats import heartbeating
from retinue.schemas.bus import (
    BUS_QUEUE,
    ROUTES_ID,
    ROUTES_MEMO,
    ROUTES_TYPE,
    Listener,
    Message,
    Receipt,
    RouteChange,
    RouteTable,
    matches,
    message_key,
)
from retinue.schemas.envelope import WORKFLOW_TYPE
from retinue.schemas.errors import Failure, clip
from retinue.schemas.limits import TASK_ID_BYTES
from retinue.schemas.payloads.calls import Address, SignalRunning
from retinue.schemas.payloads.mailbox import MAILBOX_TYPE, ChangeMailbox, Mail
from retinue.schemas.team_file.definition import task_queue
from retinue.schemas.team_file.team import Team
from retinue.schemas.values.value import fitted
from retinue.teams.expressions.evaluator import Evaluator
from retinue.teams.expressions.syntax import bare
from retinue.temporal.rpc import describe, running, unless_missing, update_with_start

# Temporal's list of workflows may be this far behind.
_LIST_LAG_SECONDS = 2


async def route_table(client: Client) -> RouteTable:
    routes = await describe(client, ROUTES_ID)
    return RouteTable.model_validate(await routes.memo_value(ROUTES_MEMO, {}) if routes else {})


async def change_routes(client: Client, change: RouteChange) -> None:
    # If someone has terminated the workflow, its memo still has the table.
    table = await route_table(client)
    place: dict[str, Any] = {"id": ROUTES_ID, "task_queue": BUS_QUEUE, "memo": {ROUTES_MEMO: table}}
    await update_with_start(client, "change", change, None, (ROUTES_TYPE, table), **place)


async def announce(client: Client, team: Team) -> None:
    """Register a team's subscriptions, replacing those of its earlier versions."""
    listener = Listener(subscribe=team.subscribe, cancel_on=team.cancel_on)
    if listener != Listener():
        listener = listener.model_copy(update={"has_secrets": bool(team.sensitive)})
    if (await route_table(client)).listeners.get(team.name, Listener()) != listener:
        await change_routes(
            client, RouteChange(listeners={team.name: None if listener == Listener() else listener})
        )


@activity.defn
async def address(request: Address) -> list[Receipt]:
    table = await route_table(activity.client())
    return await asyncio.to_thread(receipts_for, request.message, table, clock.now())


@activity.defn
async def signal_running(request: SignalRunning) -> None:
    client, signalled = activity.client(), set[str]()
    query = f"{running(WORKFLOW_TYPE)} AND TaskQueue = '{task_queue(request.team)}'"
    async with heartbeating():
        for pause in (0, _LIST_LAG_SECONDS):
            await asyncio.sleep(pause)
            for workflow_id in [
                run.id async for run in client.list_workflows(query) if run.id not in signalled
            ]:
                signalled.add(workflow_id)
                with unless_missing():
                    await client.get_workflow_handle(workflow_id).signal("message", request.message)


@activity.defn
async def change_mailbox(change: ChangeMailbox) -> Mail:
    place = {"id": change.mailbox, "task_queue": BUS_QUEUE}
    mail: Mail = await update_with_start(
        activity.client(), "change", change, Mail, (MAILBOX_TYPE, Mail()), **place
    )
    return mail


def receipts_for(message: Message, table: RouteTable, now: datetime) -> list[Receipt]:
    """The receipts for a message: at most one to start and one to signal for each team, and never an empty list."""
    header = message.header
    if header.deadline is not None and header.deadline <= now:
        return [Receipt(outcome="expired")]
    filters = {
        team: found
        for team, listener in table.listeners.items()
        if (
            found := [
                subscription.when
                for subscription in listener.subscribe
                if matches(subscription.topic, header.topic)
            ]
        )
    }
    routed: dict[str, bool] = {}
    # Where routes overlap, the most specific one comes last, and decides for the teams that it names.
    for topic, route in sorted(table.routes.items(), key=lambda item: (_specificity(item[0]), item[0])):
        if matches(topic, header.topic) and not _why_filtered(route.when, message.payload):
            picked = route.pick(header.id, topic)
            routed |= {team: team == picked for team in route.weights}

    receipts = []
    for team in sorted({*filters, *routed}):
        reasons = [_why_filtered(when, message.payload) for when in filters.get(team, [None])]
        if not routed.get(team, True):
            receipts.append(Receipt(receiver=team, outcome="muted", detail="by a route's weights"))
        elif all(reasons):
            receipts.append(Receipt(receiver=team, outcome="filtered", detail=reasons[0]))
        else:
            receipts.append(
                Receipt(
                    receiver=team,
                    outcome="started",
                    receiver_trace_id=fitted(
                        f"{team}:{message_key(header.id, message.tenant)}", TASK_ID_BYTES
                    ),
                )
            )
    for team, listener in sorted(table.listeners.items()):
        if any(matches(subscription.topic, header.topic) for subscription in listener.cancel_on):
            receipts.append(Receipt(receiver=team, outcome="signalled"))
    teams_with_secrets = {team for team, listener in table.listeners.items() if listener.has_secrets}
    receipts = [
        receipt.model_copy(update={"has_secrets": receipt.receiver in teams_with_secrets})
        for receipt in receipts
    ]
    reached = any(receipt.outcome in ("started", "signalled") for receipt in receipts)
    return receipts if reached else [Receipt(outcome="unmatched"), *receipts]


def _specificity(pattern: str) -> tuple[int, bool]:
    return sum("*" not in word for word in pattern.split(".")), not pattern.endswith("**")


def _why_filtered(when: str | None, payload: Any) -> str:
    try:
        holds = when is None or Evaluator({"message": payload}).evaluate(when)
    except Failure as failure:
        return clip(failure.message, 300)
    return "" if holds else clip(f"`{bare(when or '')}` does not hold", 300)

"""Starts tasks by the clock, through Temporal Schedules. Runs of one schedule never overlap."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

from temporalio import client as temporal
from temporalio.service import RPCError, RPCStatusCode

from retinue.client.rpc import explained
from retinue.schemas.base import seconds
from retinue.schemas.definition import task_queue
from retinue.schemas.envelope import WORKFLOW_TYPE, TaskRequest
from retinue.schemas.errors import RetinueError
from retinue.services import Services

Order = Literal["pause", "resume", "trigger", "remove"]

_MEMO = "retinue"


async def add(
    services: Services,
    id: str,
    team: str,
    request: TaskRequest,
    cron: str | None,
    every: str | None,
    timezone: str,
) -> None:
    if (cron is None) == (every is None):
        raise RetinueError("a schedule takes either a cron expression or an interval")
    if every is not None and seconds(every) < 1:
        raise RetinueError("the shortest interval is 1s")
    schedule = temporal.Schedule(
        action=temporal.ScheduleActionStartWorkflow(
            WORKFLOW_TYPE, request, id=id, task_queue=task_queue(team)
        ),
        spec=temporal.ScheduleSpec(
            cron_expressions=[] if cron is None else [cron],
            intervals=[]
            if every is None
            else [temporal.ScheduleIntervalSpec(timedelta(seconds=seconds(every)))],
            time_zone_name=timezone,
        ),
        policy=temporal.SchedulePolicy(overlap=temporal.ScheduleOverlapPolicy.SKIP),
    )
    about = {
        "team": team,
        "tenant": request.tenant,
        "when": f"every {every}" if every else f"{cron} ({timezone})",
    }
    with _explaining(id):
        try:
            await (await services.temporal()).create_schedule(id, schedule, memo={_MEMO: about})
        except temporal.ScheduleAlreadyRunningError:
            raise RetinueError(
                f"there is a schedule `{id}` already; remove it, or choose another id"
            ) from None


async def listed(services: Services) -> list[dict[str, Any]]:
    rows = []
    with _explaining(""):
        async for it in await (await services.temporal()).list_schedules():
            if about := await it.memo_value(_MEMO, None):
                paused = bool(it.schedule and it.schedule.state.paused)
                coming = it.info.next_action_times if it.info and not paused else []
                rows.append(
                    {
                        "id": it.id,
                        **about,
                        "paused": paused,
                        "next": f"{coming[0]:%Y-%m-%d %H:%M:%S}" if coming else None,
                    }
                )
    return sorted(rows, key=lambda row: row["id"])


async def give(services: Services, id: str, order: Order) -> None:
    handle = (await services.temporal()).get_schedule_handle(id)
    with _explaining(id):
        if not await (await handle.describe()).memo_value(_MEMO, None):
            raise RetinueError(f"the schedule `{id}` is not one of Retinue's")
        actions: Any = {
            "pause": handle.pause,
            "resume": handle.unpause,
            "trigger": handle.trigger,
            "remove": handle.delete,
        }
        await actions[order]()


@contextmanager
def _explaining(id: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND and id:
            raise RetinueError(f"there is no schedule `{id}`; `retinue schedule` lists them") from None
        raise explained(error, id) from error

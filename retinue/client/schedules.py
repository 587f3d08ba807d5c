"""Starts tasks on a schedule, through Temporal Schedules. Runs of one schedule never overlap."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

from temporalio import client as temporal
from temporalio.service import RPCError

from retinue.client.core import Core, Team, checked_id, task_request
from retinue.client.errors import explained, validating
from retinue.schemas.base import seconds
from retinue.schemas.envelope import WORKFLOW_TYPE
from retinue.schemas.errors import RetinueError
from retinue.schemas.team_file.definition import task_queue
from retinue.teams.load import LoadedTeam
from retinue.teams.validation import input_refusal
from retinue.temporal.rpc import is_missing

Order = Literal["pause", "resume", "trigger", "remove"]

_MEMO = "retinue"


class Schedules(Core):
    async def schedule(
        self,
        team: Team,
        input: Any = None,
        *,
        cron: str | None = None,
        every: str | None = None,
        timezone: str = "UTC",
        id: str | None = None,
        tenant: str = "default",
    ) -> str:
        """Create a schedule that starts a team's tasks, and return its id, which by default is the team's name.

        Give either `cron`, which is read in `timezone`, or an interval such as `every="10m"`. The schedule skips a
        time at which its last task is still running.
        """
        team = self._resolve_team(team)
        if isinstance(team, LoadedTeam) and (refusal := input_refusal(team.definition.team, input)):
            raise RetinueError(refusal)
        name = team if isinstance(team, str) else team.name
        id, request = checked_id(name if id is None else id), task_request(input, tenant, "normal")
        schedule = temporal.Schedule(
            temporal.ScheduleActionStartWorkflow(WORKFLOW_TYPE, request, id=id, task_queue=task_queue(name)),
            _times(cron, every, timezone),
            temporal.SchedulePolicy(overlap=temporal.ScheduleOverlapPolicy.SKIP),
        )
        about = {
            "team": name,
            "tenant": tenant,
            "when": f"every {every}" if every else f"{cron} ({timezone})",
        }
        with _explaining(id):
            await (await self.services.temporal()).create_schedule(id, schedule, memo={_MEMO: about})
        return id

    async def schedules(self) -> list[dict[str, Any]]:
        """List the schedules. The list comes from Temporal, and may be a moment behind."""
        rows = []
        with _explaining(""):
            async for schedule in await (await self.services.temporal()).list_schedules():
                if about := await schedule.memo_value(_MEMO, None):
                    paused = bool(schedule.schedule and schedule.schedule.state.paused)
                    coming = schedule.info.next_action_times if schedule.info and not paused else []
                    due = f"{coming[0]:%Y-%m-%d %H:%M:%S}" if coming else None
                    rows.append({"id": schedule.id, **about, "paused": paused, "next": due})
        return sorted(rows, key=lambda row: row["id"])

    async def change_schedule(self, id: str, order: Order) -> None:
        """Change a schedule. `order` is `pause`, `resume`, `remove`, or `trigger` to start a task now."""
        handle = (await self.services.temporal()).get_schedule_handle(id)
        with _explaining(id):
            if not await (await handle.describe()).memo_value(_MEMO, None):
                raise RetinueError(f"the schedule `{id}` is not one of Retinue's")
            orders: Any = {
                "pause": handle.pause,
                "resume": handle.unpause,
                "trigger": handle.trigger,
                "remove": handle.delete,
            }
            await orders[order]()


def _times(cron: str | None, every: str | None, timezone: str) -> temporal.ScheduleSpec:
    if (cron is None) == (every is None):
        raise RetinueError(
            "a schedule takes either a cron expression or an interval; give one of `cron` and `every`"
        )
    if cron is not None:
        return temporal.ScheduleSpec(cron_expressions=[cron], time_zone_name=timezone)
    with validating():
        interval = timedelta(seconds=seconds(every))
    if interval < timedelta(seconds=1):
        raise RetinueError("the shortest interval is 1s")
    return temporal.ScheduleSpec(intervals=[temporal.ScheduleIntervalSpec(interval)], time_zone_name=timezone)


@contextmanager
def _explaining(id: str) -> Iterator[None]:
    try:
        yield
    except temporal.ScheduleAlreadyRunningError:
        raise RetinueError(f"there is a schedule `{id}` already; remove it, or choose another id") from None
    except RPCError as error:
        if id and is_missing(error):
            raise RetinueError(f"there is no schedule `{id}`; `retinue schedule` lists them") from None
        raise explained(error, id) from error

"""The Python API. The command line is built on it."""

import asyncio
import logging
import shlex
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    contextmanager,
    nullcontext,
)
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from pydantic import ValidationError
from temporalio import exceptions
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.common import Priority as TemporalPriority
from temporalio.common import WorkflowIDReusePolicy
from temporalio.service import RPCError, RPCStatusCode

from retinue.analytics import queries
from retinue.analytics.trace import Span, tree_of
from retinue.client import agents, bus, schedules
from retinue.client.holds import HoldHandle, open_holds
from retinue.client.rpc import WORKER_WAIT_SECONDS, explained, explaining
from retinue.client.schedules import Order as ScheduleOrder
from retinue.client.task import TaskHandle as TaskHandle
from retinue.client.workers import Workers
from retinue.schemas.base import Mistake, first_fault, seconds
from retinue.schemas.bus import Header, Message, Published, Route, RouteChange, broadcast_id
from retinue.schemas.definition import task_queue
from retinue.schemas.envelope import WORKFLOW_TYPE, Envelope, Priority, TaskRequest
from retinue.schemas.errors import Failure, RetinueError
from retinue.schemas.fields import json_schema
from retinue.schemas.hold import Answer, Decision, Hold
from retinue.schemas.steward import Order
from retinue.services import Services
from retinue.settings import Settings
from retinue.teams import builder
from retinue.teams.expressions.inference import Context, infer
from retinue.teams.expressions.shapes import ANYTHING
from retinue.teams.load import LoadedTeam, is_path, load_team
from retinue.teams.validation import mismatch

if TYPE_CHECKING:
    from retinue.audit.verify import Verification

TeamSource = str | Path | builder.Team
Team = TeamSource | LoadedTeam
"""A team's file or folder, a team already loaded, or the name of one that workers serve."""

log = logging.getLogger("retinue")


class Client:
    """Starts tasks, answers holds and reads the ledger. Use it as `async with Client() as client`."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.services = Services(settings or Settings.from_environment())
        self._workers = Workers(self.services)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.services.close()

    def load(self, path: TeamSource, *, model: str | None = None) -> LoadedTeam:
        """Read and check a team. `model`, or else RETINUE_MODEL, serves the agents that name none."""
        return load_team(path, model=model or self.services.settings.model)

    def worker(
        self, *teams: TeamSource | LoadedTeam, model: str | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Serve teams, and their sub-teams, in this process for the length of a block."""
        return self._workers.serving(
            *(it if isinstance(it, LoadedTeam) else self.load(it, model=model) for it in teams)
        )

    async def start(
        self,
        team: Team,
        input: Any = None,
        *,
        id: str | None = None,
        tenant: str = "default",
        priority: Priority = "normal",
    ) -> TaskHandle:
        """Hand a task to the team's workers. If a task has this `id` already, attach to that one."""
        team = self._resolved(team)
        name = team if isinstance(team, str) else team.name
        request = task_request(input, tenant, priority)
        id = id or f"{name}-{uuid.uuid4().hex[:12]}"
        temporal = await self.services.temporal()
        attached = False
        with explaining(id):
            try:
                await temporal.start_workflow(
                    WORKFLOW_TYPE,
                    request,
                    id=id,
                    task_queue=task_queue(name),
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                    priority=TemporalPriority(priority_key=1 if priority == "urgent" else None),
                    # So that the task pins this process's definition, whoever else serves the team.
                    request_eager_start=self._workers.serves(name),
                    static_summary=f"A task of the team {name}",
                )
            except exceptions.WorkflowAlreadyStartedError:
                attached = True
        task = await self.task(id)
        if attached and (other := await task.team()) != name:
            raise RetinueError(f"the id `{id}` belongs to a task of the team `{other}`; choose another")
        task.attached = attached
        return task

    async def run(
        self, team: Team, input: Any = None, *, model: str | None = None, **options: Any
    ) -> Envelope:
        """Run one task to its end. A path brings its own worker, unless TEMPORAL_ADDRESS is set.

        It waits for people to answer the task's holds. `options` are those of `start`.
        """
        team = self._resolved(team, model)
        async with AsyncExitStack() as stack:
            if isinstance(team, LoadedTeam) and self.brings_worker(team):
                await stack.enter_async_context(self.worker(team))
            elif not (options.get("id") and await self.has_task(options["id"])):
                await self.await_worker(team if isinstance(team, str) else team.name)
            task, known = await self.start(team, input, **options), set[str]()
            while isinstance(outcome := await task.result_or_holds(known), list):
                for hold in outcome:
                    known.add(hold.hold_id)
                    log.warning("The task waits for a person: retinue holds %s", shlex.quote(hold.hold_id))
            if self.brings_worker(team):
                await task.await_outgoing()
            return outcome

    async def await_worker(self, team: str) -> None:
        """Temporal would accept a task for a misspelt team, and keep it for ever."""
        for waited in range(2 * WORKER_WAIT_SECONDS):
            if self._workers.serves(team) or await self.has_worker(team):
                return
            if not waited:
                log.info("Waiting for a worker of the team `%s`.", team)
            await asyncio.sleep(0.5)
        raise RetinueError(f"no worker serves a team named `{team}`; start one with `retinue worker PATH`")

    def brings_worker(self, team: str | LoadedTeam) -> bool:
        return isinstance(team, LoadedTeam) and not self.services.settings.deployed

    async def task(self, id: str) -> TaskHandle:
        temporal = await self.services.temporal()
        page = f"namespaces/{quote(temporal.namespace, safe='')}/workflows/{quote(id, safe='')}"
        ui = self.services.temporal_ui
        return TaskHandle(self.services, temporal.get_workflow_handle(id), ui and f"{ui.rstrip('/')}/{page}")

    async def has_task(self, id: str) -> bool:
        temporal = await self.services.temporal()
        try:
            await temporal.get_workflow_handle(id).describe()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise explained(error, id) from error
            return False
        return True

    async def has_worker(self, team: str) -> bool:
        """Temporal goes on listing a worker for some minutes after it is killed."""
        temporal = await self.services.temporal()
        request = DescribeTaskQueueRequest(
            namespace=temporal.namespace,
            task_queue=TaskQueue(name=task_queue(team)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        with explaining(team):
            return bool((await temporal.workflow_service.describe_task_queue(request, retry=True)).pollers)

    async def holds(self, *, team: str | None = None, tenant: str | None = None) -> list[Hold]:
        """The open holds, the oldest first. Temporal's list may be a moment behind."""
        return await open_holds(self.services, team, tenant)

    async def hold(self, hold_id: str) -> Hold:
        """One open hold. If a worker is running, it comes with `arguments` and `data_schema`."""
        return await (await HoldHandle.of(self.services, hold_id)).read()

    async def answer(self, hold_id: str, decision: Decision, *, by: str, **details: Any) -> Answer:
        """`details` are `note`, `data`, `tokens` and `usd`. A refusal is raised, with its reason."""
        with _validating():
            answer = Answer(hold_id=hold_id, decision=decision, by=by, **details).within_limits()
        return await (await HoldHandle.of(self.services, hold_id)).answer(answer)

    async def agents(self, *, team: str | None = None) -> list[dict[str, Any]]:
        """A row for each agent, or one for each of its breakers that has something to show."""
        return await agents.agents(self.services, team)

    async def freeze(
        self, team: str, agent: str, *, by: str, tenant: str | None = None, note: str = ""
    ) -> bool:
        """Keep work from an agent until it is released. False if the order awaits a worker."""
        order = Order(action="freeze", agent=agent, tenant=tenant, by=by, note=note)
        return await agents.give(self.services, team, order)

    async def release(self, team: str, agent: str, *, by: str, tenant: str | None = None) -> bool:
        """End a freeze or a pause. False if the order awaits a worker."""
        order = Order(action="release", agent=agent, tenant=tenant, by=by)
        return await agents.give(self.services, team, order)

    async def publish(
        self,
        topic: str,
        message: Any = None,
        *,
        id: str | None = None,
        tenant: str = "default",
        sender: str = "user",
        kind: str = "event",
        context: Sequence[str] = (),
        deadline: str | None = None,
    ) -> Published:
        """Start a task of each team that subscribes. If a message has had this `id`, nothing is sent."""
        id = uuid.uuid4().hex[:16] if id is None else id
        request = task_request(message, tenant, "normal")
        with _validating():
            due = None if deadline is None else datetime.now(UTC) + timedelta(seconds=seconds(deadline))
            header = Header(
                id=id,
                topic=topic,
                sender=sender,
                kind=kind,
                context=list(context),
                deadline=due,
                trace_id=broadcast_id(id, tenant),
            )
        async with self._bus():
            return await bus.publish(
                self.services, Message(header=header, tenant=tenant, payload=request.input)
            )

    async def routes(self) -> list[dict[str, Any]]:
        """A row for each team and topic: those that an operator has set, then those of the teams' files."""
        return list((await bus.table(self.services)).rows())

    async def set_route(
        self, topic: str, weights: Mapping[str, float], *, when: str | None = None, by: str = "user"
    ) -> None:
        """Send each message on a topic to one of some teams, by weight. Their own filters still apply."""
        with _validating():
            route = Route(weights=dict(weights), when=when, by=by)
            infer(route.when, Context({"message": ANYTHING}))
            change = RouteChange(routes={topic: route})
        async with self._bus():
            await bus.change(self.services, change)

    async def remove_route(self, topic: str) -> None:
        if topic not in (await bus.table(self.services)).routes:
            raise RetinueError(
                f"no route was set for `{topic}`; to mute a team's own subscription, give it the weight 0"
            )
        async with self._bus():
            await bus.change(self.services, RouteChange(routes={topic: None}))

    async def forget_subscriptions(self, team: str) -> None:
        """For a team that is retired. They come back if one of its workers starts."""
        if team not in (await bus.table(self.services)).listeners:
            raise RetinueError(f"`{team}` has no subscriptions; `retinue routes` lists them")
        async with self._bus():
            await bus.change(self.services, RouteChange(listeners={team: None}))

    def _bus(self) -> AbstractAsyncContextManager[None]:
        """On one machine, the bus works even when no team is served."""
        return nullcontext() if self.services.settings.deployed else self._workers.serving()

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
        """Start a task at each such time, unless the last is still running. Returns the schedule's id."""
        team = self._resolved(team)
        name, spec = (team, None) if isinstance(team, str) else (team.name, team.definition.team.input_schema)
        if spec is not None and (reason := mismatch(input, json_schema(spec, closed=False))):
            raise RetinueError(f"the input does not match `input_schema`: {reason}")
        with _validating():
            await schedules.add(
                self.services, id or name, name, task_request(input, tenant, "normal"), cron, every, timezone
            )
        return id or name

    async def schedules(self) -> list[dict[str, Any]]:
        """Temporal's list may be a moment behind."""
        return await schedules.listed(self.services)

    async def change_schedule(self, id: str, order: "ScheduleOrder") -> None:
        await schedules.give(self.services, id, order)

    async def sql(self, query: str, parameters: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """Run a read-only query in the database `retinue`. Write a parameter as `{name:String}`."""
        return await (await self.services.database()).rows(query, parameters)

    async def verify(
        self, id: str | None = None, *, since: str | None = None, repair: bool = False
    ) -> "Verification":
        """Check one task, or all. `since` is a duration. `repair` first restores missing events."""
        from retinue.audit.verify import verify

        start = None if since is None else datetime.now(UTC) - timedelta(seconds=seconds(since))
        temporal, database = await self.services.temporal(), await self.services.database()
        with explaining(id or ""):
            return await verify(
                temporal, database, self.services.settings.ledger_keys, id, start, repair=repair
            )

    async def tasks(
        self,
        *,
        team: str | None = None,
        tenant: str | None = None,
        status: str | None = None,
        limit: int = 20,
    ) -> list[dict[str, Any]]:
        """Rows of the view `tasks`, the newest first."""
        return await queries.tasks(
            await self.services.database(), team=team, tenant=tenant, status=status, limit=limit
        )

    async def cost(
        self,
        by: queries.Grouping = "agent",
        *,
        team: str | None = None,
        tenant: str | None = None,
        trace_id: str | None = None,
        since: str | None = None,
    ) -> list[dict[str, Any]]:
        """Calls, tokens and USD. `since` is a duration, such as `7d`."""
        since_seconds = None if since is None else seconds(since)
        database = await self.services.database()
        return await queries.cost(
            database, by, team=team, tenant=tenant, trace_id=trace_id, since_seconds=since_seconds
        )

    async def trace(self, id: str) -> Span:
        """What the ledger holds of the newest task with this id, as a tree."""
        if not (events := await queries.events(await self.services.database(), id)):
            raise RetinueError(f"the ledger has no task `{id}`; `retinue tasks` lists those that it has")
        return tree_of(id, events)

    def _resolved(self, team: Team, model: str | None = None) -> str | LoadedTeam:
        if isinstance(team, LoadedTeam) or (isinstance(team, str) and not is_path(team)):
            return team
        return self.load(team, model=model)


def run(team: Team, input: Any = None, **options: Any) -> Envelope:
    """`Client.run`, for code that is not async."""

    async def once() -> Envelope:
        async with Client() as client:
            return await client.run(team, input, **options)

    return asyncio.run(once())


def task_request(input: Any, tenant: str, priority: Priority) -> TaskRequest:
    with _validating():
        return TaskRequest(input=input, tenant=tenant, priority=priority).within_limits()


@contextmanager
def _validating() -> Iterator[None]:
    """Refuse here what Temporal would refuse less clearly."""
    try:
        yield
    except ValidationError as invalid:
        raise RetinueError(first_fault(invalid)) from None
    except (Failure, Mistake) as error:
        raise RetinueError(str(error)) from None

"""The Python API. The command line is built on it."""

import asyncio
import logging
import shlex
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import (
    asynccontextmanager,
)
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import orjson
from temporalio import exceptions
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.common import Priority as TemporalPriority
from temporalio.common import WorkflowIDReusePolicy
from temporalio.service import RPCError, RPCStatusCode

from retinue.analytics import queries
from retinue.analytics.trace import Span as Span
from retinue.analytics.trace import tree_of as tree_of
from retinue.client import agents, schedules
from retinue.client.access import Tokens
from retinue.client.bus import Bus
from retinue.client.conversations import Conversation
from retinue.client.core import Team, task_request
from retinue.client.forks import plan_fork
from retinue.client.holds import HoldHandle, open_holds
from retinue.client.ledger import Ledger
from retinue.client.memory import Memories
from retinue.client.rpc import WORKER_WAIT_SECONDS, explained, explaining, validating
from retinue.client.schedules import Order as ScheduleOrder
from retinue.client.task import TaskHandle as TaskHandle
from retinue.client.workers import Workers as Workers
from retinue.schemas.base import Mistake as Mistake
from retinue.schemas.base import first_fault as first_fault
from retinue.schemas.base import seconds as seconds
from retinue.schemas.bus import Header as Header
from retinue.schemas.bus import Message as Message
from retinue.schemas.bus import Published as Published
from retinue.schemas.bus import Route as Route
from retinue.schemas.bus import RouteChange as RouteChange
from retinue.schemas.bus import broadcast_id as broadcast_id
from retinue.schemas.definition import task_queue
from retinue.schemas.envelope import WORKFLOW_TYPE, Envelope, Priority
from retinue.schemas.envelope import TaskRequest as TaskRequest
from retinue.schemas.errors import Failure as Failure
from retinue.schemas.errors import RetinueError
from retinue.schemas.fields import json_schema
from retinue.schemas.hold import Answer, Decision, Hold
from retinue.schemas.memory import Access, Shelf
from retinue.schemas.secrets import MASKED
from retinue.schemas.steward import Order
from retinue.schemas.value import as_text
from retinue.services import Services as Services
from retinue.settings import Settings as Settings
from retinue.teams import builder as builder
from retinue.teams.expressions.inference import Context as Context
from retinue.teams.expressions.inference import infer as infer
from retinue.teams.expressions.shapes import ANYTHING as ANYTHING
from retinue.teams.load import LoadedTeam
from retinue.teams.load import is_path as is_path
from retinue.teams.load import load_team as load_team
from retinue.teams.validation import mismatch

if TYPE_CHECKING:
    from retinue.audit.verify import Verification as Verification

log = logging.getLogger("retinue")


class Client(Bus, Ledger, Memories, Tokens):
    """Starts tasks, answers holds and reads the ledger. Use it as `async with Client() as client`."""

    async def start(
        self,
        team: Team,
        input: Any = None,
        *,
        id: str | None = None,
        tenant: str = "default",
        priority: Priority = "normal",
        **more: Any,
    ) -> TaskHandle:
        """Hand a task to the team's workers. If a task has this `id` already, attach to that one.

        `more` may have a `model` for every agent, or `trial="dry"` for a run that changes nothing.
        """
        team = self._resolved(team)
        name = team if isinstance(team, str) else team.name
        request = task_request(input, tenant, priority, **more)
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
        async with self.serving(team, options.get("id")):
            task, known = await self.start(team, input, **options), set[str]()
            while isinstance(outcome := await task.result_or_holds(known), list):
                for hold in outcome:
                    known.add(hold.hold_id)
                    log.warning("The task waits for a person: retinue holds %s", shlex.quote(hold.hold_id))
            if self.brings_worker(team):
                await task.await_outgoing()
            return outcome

    async def converse(self, team: Team, *, id: str | None = None, **options: Any) -> Conversation:
        """Begin a conversation, or go on with the one that has this `id`. `options` are those of `start`."""
        task = await self.start(team, id=id, conversation=True, **options)
        return Conversation(
            self.services, (await self.services.temporal()).get_workflow_handle(task.id), task.url
        )

    async def fork(
        self,
        original: str,
        start: str | None = None,
        *,
        edits: Mapping[str, Any] | None = None,
        team: Team | None = None,
        id: str | None = None,
        **options: Any,
    ) -> TaskHandle:
        """Start a task that reuses another's results from before the step `start`, and before any in `edits`.

        With neither, it reuses every step that succeeded. `options` are those of `start`, and `input`.
        """
        database = await self.services.database()
        if await self.has_task(original) and await (await self.task(original)).is_running():
            raise RetinueError(f"`{original}` is still running, and may yet write; wait for it, or cancel it")
        first = await queries.start_of(database, original)
        team = self._resolved(team or first["team"])
        definition = await self.definition(team, model=options.get("model"))
        plan = await plan_fork(database, definition, original, start, edits or {})
        if "input" not in options:
            options["input"] = orjson.loads(first["payload"] or "{}").get("input", MASKED)
            if MASKED in as_text(options["input"]):
                if not await self.has_task(original):
                    raise RetinueError(
                        f"the input of `{original}` is masked or has expired; give it with --input"
                    )
                options["input"] = await (await self.task(original)).input()
        if plan.lost:
            log.warning(
                "These run again, as the ledger does not have their results: %s", ", ".join(plan.lost[:10])
            )
        if plan.notes:
            access = Access(
                shelf=Shelf(layer="case", owner=plan.fork.case),
                tenant=first["tenant"],
                author="fork",
                trace_id=original,
            )
            async with self._committing() as committer:
                await committer.commit(access, plan.fork.case, plan.notes)
        id = id or f"{original}-fork-{uuid.uuid4().hex[:6]}"
        return await self.start(
            team,
            id=id,
            fork=plan.fork,
            **{"tenant": first["tenant"], "trial": first["facts"].get("trial")} | options,
        )

    @asynccontextmanager
    async def serving(self, team: str | LoadedTeam, id: str | None = None) -> AsyncIterator[None]:
        """Bring the team's worker where that is allowed. Otherwise see that it has one, or has the task `id`."""
        if isinstance(team, LoadedTeam) and self.brings_worker(team):
            async with self.worker(team):
                yield
            return
        if not (id and await self.has_task(id)):
            await self.await_worker(team if isinstance(team, str) else team.name)
        yield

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
        with validating():
            answer = Answer(hold_id=hold_id, decision=decision, by=by, **details).within_limits()
        return await (await HoldHandle.of(self.services, hold_id)).answer(answer)

    async def agents(self, *, team: str | None = None, tenants: Sequence[str] = ()) -> list[dict[str, Any]]:
        """A row for each agent, or one for each of its breakers that has something to show."""
        return await agents.agents(self.services, team, tenants)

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
        with validating():
            await schedules.add(
                self.services, id or name, name, task_request(input, tenant, "normal"), cron, every, timezone
            )
        return id or name

    async def schedules(self) -> list[dict[str, Any]]:
        """Temporal's list may be a moment behind."""
        return await schedules.listed(self.services)

    async def change_schedule(self, id: str, order: "ScheduleOrder") -> None:
        await schedules.give(self.services, id, order)


def run(team: Team, input: Any = None, **options: Any) -> Envelope:
    """`Client.run`, for code that is not async."""

    async def once() -> Envelope:
        async with Client() as client:
            return await client.run(team, input, **options)

    return asyncio.run(once())

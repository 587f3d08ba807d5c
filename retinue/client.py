"""The Python API. The command line is built on it."""

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import orjson
from pydantic import ValidationError
from temporalio import exceptions
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError, WorkflowHandle
from temporalio.common import Priority as TemporalPriority
from temporalio.common import WorkflowIDReusePolicy
from temporalio.service import RPCError, RPCStatusCode

from retinue.analytics import queries, store
from retinue.analytics.trace import Span, tree_of
from retinue.schemas.base import seconds
from retinue.schemas.definition import task_queue
from retinue.schemas.envelope import (
    OUTCOME_MEMO,
    WORKFLOW_TYPE,
    Envelope,
    Error,
    Priority,
    Progress,
    TaskRequest,
)
from retinue.schemas.errors import Failure, RetinueError
from retinue.services import Services
from retinue.settings import Settings
from retinue.teams.load import LoadedTeam, is_path, load_team

Team = str | Path | LoadedTeam
"""A team's file or folder, a team already loaded, or the name of one that workers serve."""

log = logging.getLogger("retinue")

_WORKER_WAIT_SECONDS = 15


class TaskHandle:
    """A task, running or ended."""

    def __init__(self, services: Services, handle: WorkflowHandle[Any, Any], url: str | None) -> None:
        self.id = handle.id
        self.url = url
        """Its page in Temporal's UI, if the UI's address is known."""
        self.attached = False
        """`start` found that a task had this id already, and started nothing."""
        self._services = services
        self._handle = handle

    async def result(self) -> Envelope:
        """Wait for the task to end, through any outage. A failure is an envelope, not an exception."""
        while True:
            try:
                envelope = await self._ending()
            except RPCError as error:
                if error.status not in _AWAY:
                    raise _explained(error, self.id) from error
                await asyncio.sleep(1)
            else:
                return await self._with_stored_data(envelope) if envelope.meta.stored else envelope

    async def status(self, *, timeout: float = 10) -> Progress:
        """Its state, current steps and spend. A worker has to answer this."""
        with _explaining(self.id):
            progress: Progress = await self._handle.query(
                "status", result_type=Progress, rpc_timeout=timedelta(seconds=timeout)
            )
        return progress

    async def is_running(self) -> bool:
        with _explaining(self.id):
            return (await self._handle.describe()).status == WorkflowExecutionStatus.RUNNING

    async def team(self) -> str:
        with _explaining(self.id):
            return (await self._handle.describe()).task_queue.removeprefix(task_queue(""))

    async def cancel(self) -> None:
        """Ask it to stop. Calls in flight are cancelled and recorded, and `finally` runs."""
        if not await self.is_running():
            raise RetinueError(f"the task `{self.id}` has already ended")
        with _explaining(self.id):
            await self._handle.cancel()

    async def _ending(self) -> Envelope:
        try:
            return Envelope.model_validate(await self._handle.result())
        except WorkflowFailureError as failure:
            cause = failure.cause
        if isinstance(cause, exceptions.ApplicationError) and cause.details:
            return Envelope.model_validate(cause.details[0])
        if isinstance(cause, exceptions.CancelledError):
            left = await (await self._handle.describe()).memo_value(OUTCOME_MEMO, None)
            return Envelope.model_validate(left or {"trace_id": self.id, "status": "cancelled"})
        code: Any = "timeout" if isinstance(cause, exceptions.TimeoutError) else "flow_failed"
        error = Error(code=code, message=f"Temporal ended the workflow: {cause}")
        return Envelope(trace_id=self.id, status="failed", error=error)

    async def _with_stored_data(self, envelope: Envelope) -> Envelope:
        data = orjson.loads(await store.get(await self._services.database(), envelope.data["stored"]))
        return envelope.model_copy(
            update={"data": data, "meta": envelope.meta.model_copy(update={"stored": False})}
        )


class Client:
    """Starts tasks and reads the ledger. Use it as `async with Client() as client`."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.services = Services(settings or Settings.from_environment())
        self._serving: list[str] = []
        self._brought: dict[str, AsyncExitStack] = {}
        self._runs: Counter[str] = Counter()
        self._bringing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.services.close()

    def load(self, path: str | Path, *, model: str | None = None) -> LoadedTeam:
        """Read and check a team. `model`, or else RETINUE_MODEL, serves the agents that name none."""
        return load_team(path, model=model or self.services.settings.model)

    @asynccontextmanager
    async def worker(self, *teams: str | Path | LoadedTeam, model: str | None = None) -> AsyncIterator[None]:
        """Serve teams in this process for the length of a block."""
        from retinue.worker import serving

        loaded = [team if isinstance(team, LoadedTeam) else self.load(team, model=model) for team in teams]
        async with AsyncExitStack() as stack:
            for team in loaded:
                if team.name in self._serving:
                    raise RetinueError(f"two teams are named `{team.name}`; rename one")
                self._serving.append(team.name)
                stack.callback(self._serving.remove, team.name)
                await stack.enter_async_context(serving(team, self.services))
            yield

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
        with _explaining(id):
            try:
                await temporal.start_workflow(
                    WORKFLOW_TYPE,
                    request,
                    id=id,
                    task_queue=task_queue(name),
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                    priority=TemporalPriority(priority_key=1 if priority == "urgent" else None),
                    # So that the task pins this process's definition, whoever else serves the team.
                    request_eager_start=name in self._serving,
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

        `options` are those of `start`.
        """
        team = self._resolved(team, model)
        async with AsyncExitStack() as stack:
            if isinstance(team, LoadedTeam) and (team.name in self._brought or self.brings_worker(team)):
                await stack.enter_async_context(self._shared_worker(team))
            elif not (options.get("id") and await self.has_task(options["id"])):
                await self.await_worker(team if isinstance(team, str) else team.name)
            return await (await self.start(team, input, **options)).result()

    @asynccontextmanager
    async def _shared_worker(self, team: LoadedTeam) -> AsyncIterator[None]:
        """Runs of one team that overlap share a worker, which stops after the last."""
        async with self._bringing:
            if team.name not in self._brought:
                stack = AsyncExitStack()
                self._brought[team.name] = stack
                try:
                    await stack.enter_async_context(self.worker(team))
                except BaseException:
                    del self._brought[team.name]
                    raise
            self._runs[team.name] += 1
        try:
            yield
        finally:
            async with self._bringing:
                self._runs[team.name] -= 1
                if not self._runs[team.name]:
                    await self._brought[team.name].aclose()
                    del self._brought[team.name]

    async def await_worker(self, team: str) -> None:
        """Temporal would accept a task for a misspelt team, and keep it for ever."""
        for waited in range(2 * _WORKER_WAIT_SECONDS):
            if team in self._serving or await self.has_worker(team):
                return
            if not waited:
                log.info("Waiting for a worker of the team `%s`.", team)
            await asyncio.sleep(0.5)
        raise RetinueError(f"no worker serves a team named `{team}`; start one with `retinue worker PATH`")

    def brings_worker(self, team: str | LoadedTeam) -> bool:
        return isinstance(team, LoadedTeam) and not (
            self.services.settings.deployed or team.name in self._serving
        )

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
                raise _explained(error, id) from error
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
        with _explaining(team):
            return bool((await temporal.workflow_service.describe_task_queue(request, retry=True)).pollers)

    async def sql(self, query: str, parameters: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """Run a read-only query in the database `retinue`. Write a parameter as `{name:String}`."""
        return await (await self.services.database()).rows(query, parameters)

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
    """Refuse here what Temporal would refuse less clearly."""
    try:
        return TaskRequest(input=input, tenant=tenant, priority=priority).within_limits()
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise RetinueError(f"`{error['loc'][0]}` is wrong: {error['msg']}") from None
    except Failure as failure:
        raise RetinueError(failure.message) from None


_AWAY = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
)


@contextmanager
def _explaining(id: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        raise _explained(error, id) from error


def _explained(error: RPCError, id: str) -> RetinueError:
    if error.status == RPCStatusCode.NOT_FOUND and "amespace" not in error.message:
        return RetinueError(f"Temporal has no task `{id}`; `retinue tasks` lists the tasks")
    return RetinueError(f"Temporal says: {error.message}")

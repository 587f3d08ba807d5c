"""Starts tasks and conversations, and makes sure that they have a worker."""

import asyncio
import logging
import shlex
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote

from temporalio import exceptions
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.common import Priority as TemporalPriority
from temporalio.common import WorkflowIDReusePolicy

from retinue import clock
from retinue.analytics.permits import issue_permit
from retinue.client.conversations import Conversation
from retinue.client.core import WORKER_WAIT_SECONDS, Core, Team, TeamOf, checked_id, task_request
from retinue.client.errors import explaining
from retinue.client.task import TaskHandle
from retinue.schemas.envelope import (
    NEW_ID_MEMO,
    REPEAT_MEMO,
    URGENT_PRIORITY_KEY,
    WORKFLOW_TYPE,
    Envelope,
    Output,
    Priority,
)
from retinue.schemas.errors import NotFound, RetinueError
from retinue.schemas.limits import TASK_ID_BYTES
from retinue.schemas.stream import StreamEvent
from retinue.schemas.team_file.definition import task_queue
from retinue.schemas.values.instances import as_data
from retinue.schemas.values.value import canonical, fitted
from retinue.teams.load import LoadedTeam
from retinue.temporal.rpc import describe

log = logging.getLogger("retinue")


class Tasks(Core):
    async def start(
        self,
        team: TeamOf[Output],
        input: Any = None,
        *,
        id: str | None = None,
        tenant: str | None = None,
        priority: Priority = "normal",
        private: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> TaskHandle[Output]:
        """Start a task and return its handle, without waiting for it. A worker of the team has to run it.

        If a task already has this `id`, the handle is that task's. If only the ledger still has that task, nothing
        runs, and the result is the ledger's, with a warning. Without `tenant`, a new task belongs to the tenant
        `default`, and an existing one may belong to any.

        `private` has values for tools and functions, such as a credential. They reach neither a model nor the
        ledger.

        `more` takes `model`, which replaces every agent's model; `stream=True`, to stream the answer as it is
        written; `history`, the earlier messages of a chat that you keep, each with a `role` and a `text`; and
        `trial="dry"`, for a run that changes nothing.
        """
        found = self._resolve_team(team)
        name = found if isinstance(found, str) else found.name
        more |= {"private": as_data(dict(private or {}))}
        request = task_request(input, "default" if tenant is None else tenant, priority, **more)
        memo = {NEW_ID_MEMO: True} if id is None else None
        id = fitted(f"{name}-{uuid.uuid4().hex[:12]}", TASK_ID_BYTES) if id is None else checked_id(id)
        if request.is_a_test:
            await issue_permit(await self.services.database(), id)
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
                    priority=TemporalPriority(
                        priority_key=URGENT_PRIORITY_KEY if priority == "urgent" else None
                    ),
                    # So that the task pins this process's definition, whoever else serves the team.
                    request_eager_start=self._workers.serves(name),
                    memo=memo,
                    static_summary=f"A task of the team {name}",
                )
            except exceptions.WorkflowAlreadyStartedError:
                attached = True
        task = await self.task(id)
        if attached and (other := await task.team()) != name:
            raise RetinueError(f"the id `{id}` belongs to a task of the team `{other}`; choose another")
        if attached and tenant is not None and await task.tenant() != request.tenant:
            raise RetinueError(f"the id `{id}` belongs to a task of another tenant; choose another")
        if attached and input is not None:
            await _warn_of_another_input(task, request.input)
        task.attached, task.output_type = attached, Any if isinstance(found, str) else found.output_type
        return task

    async def run(
        self, team: TeamOf[Output], input: Any = None, *, model: str | None = None, **options: Any
    ) -> Envelope[Output]:
        """Run one task to its end, and return its envelope. It waits for people to answer the task's holds.

        Unless `team` is only a name, or TEMPORAL_ADDRESS is set, the team's worker runs in this process meanwhile.
        `model` is used by the agents that name none. `options` takes the arguments of `start`, such as `id`,
        `tenant`, `priority` and `private`.
        """
        team = self._resolve_team(team, model)
        async with self.serving(team, options.get("id")):
            task, known = await self.start(team, input, **options), set[str]()
            while isinstance(outcome := await task.result_or_holds(known), list):
                for hold in outcome:
                    known.add(hold.hold_id)
                    log.warning("The task waits for a person: retinue holds %s", shlex.quote(hold.hold_id))
            if self.brings_worker(team):
                await task.await_outgoing()
            return outcome

    async def stream(
        self, team: Team, input: Any = None, *, model: str | None = None, **options: Any
    ) -> AsyncGenerator[StreamEvent]:
        """Run one task as `run` does, with the same arguments, and yield its events. The last one has the envelope."""
        team = self._resolve_team(team, model)
        async with self.serving(team, options.get("id")):
            task = await self.start(team, input, stream=True, **options)
            async with aclosing(task.stream()) as events:
                async for event in events:
                    if event.kind == "end" and self.brings_worker(team):
                        await task.await_outgoing()
                    yield event

    async def conversation(self, id: str) -> Conversation:
        """Return a handle on a conversation that has already begun."""
        task, temporal = await self.task(id), await self.services.temporal()
        return Conversation(self.services, temporal.get_workflow_handle(id), task.url)

    async def converse(self, team: Team, *, id: str | None = None, **options: Any) -> Conversation:
        """Begin a conversation, or continue the one that has this `id`. A worker of the team has to run it.

        `options` takes the arguments of `start`, such as `tenant`, `private` and `model`.
        """
        task = await self.start(team, id=id, conversation=True, **options)
        conversation = await self.conversation(task.id)
        conversation.attached = task.attached
        return conversation

    @asynccontextmanager
    async def serving(self, team: str | LoadedTeam, id: str | None = None) -> AsyncIterator[None]:
        """Make sure that a team has a worker for the length of an `async with` block.

        If `brings_worker` is true, the worker runs in this process. Otherwise this waits for one, unless the task
        `id` already exists.
        """
        if isinstance(team, LoadedTeam) and self.brings_worker(team):
            async with self.worker(team):
                yield
            return
        if id is None or not await self.has_task(checked_id(id)):
            await self.await_worker(team if isinstance(team, str) else team.name)
        yield

    async def await_worker(self, team: str) -> None:
        """Wait a short while for the team to have a worker, and raise `RetinueError` if it gets none.

        Call it before `start` to catch a misspelt name, since Temporal would accept the task and keep it for ever.
        """
        if await self.has_worker(team):
            return
        log.info("Waiting for a worker of the team `%s`.", team)
        if not await self.has_worker(team, within_seconds=WORKER_WAIT_SECONDS):
            raise RetinueError(
                f"no worker serves a team named `{team}`; start one with `retinue worker PATH`"
            )

    def brings_worker(self, team: str | LoadedTeam) -> bool:
        """Whether the team's worker would run in this process: the team is loaded, and TEMPORAL_ADDRESS is unset."""
        return isinstance(team, LoadedTeam) and not self.services.settings.deployed

    async def task(self, id: str) -> TaskHandle:
        """Return a handle on the task that has this id. This does not check that the task exists."""
        temporal = await self.services.temporal()
        page = f"namespaces/{quote(temporal.namespace, safe='')}/workflows/{quote(id, safe='')}"
        ui = self.services.temporal_ui
        return TaskHandle(self.services, temporal.get_workflow_handle(id), ui and f"{ui.rstrip('/')}/{page}")

    async def has_task(self, id: str) -> bool:
        """Whether Temporal still has the task with this id. A later start of the id that ran nothing does not count."""
        with explaining(id):
            found = await describe(await self.services.temporal(), id)
        return found is not None and REPEAT_MEMO not in found.raw_info.memo.fields

    async def has_worker(self, team: str, *, within_seconds: float = 0) -> bool:
        """Whether the team has a worker, or gets one within this time.

        Temporal lists a worker only a moment after it has started, and for some minutes after it is killed.
        """
        give_up_at = clock.monotonic() + within_seconds
        while not (self._workers.serves(team) or await self._has_poller(team)):
            if clock.monotonic() >= give_up_at:
                return False
            await asyncio.sleep(0.25)
        return True

    async def _has_poller(self, team: str) -> bool:
        temporal = await self.services.temporal()
        request = DescribeTaskQueueRequest(
            namespace=temporal.namespace,
            task_queue=TaskQueue(name=task_queue(team)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        with explaining(team):
            return bool((await temporal.workflow_service.describe_task_queue(request, retry=True)).pollers)


async def _warn_of_another_input(task: TaskHandle, input: Any) -> None:
    # The first run of a long task may have left Temporal.
    with suppress(NotFound):
        if canonical(await task.input()) != canonical(input):
            log.warning("The id `%s` came before with another input, so this input was not used.", task.id)

"""Plans and starts the undoing of a task that has ended."""

from dataclasses import dataclass
from datetime import timedelta

from pydantic import TypeAdapter
from temporalio.client import WorkflowQueryFailedError
from temporalio.service import RPCError

from retinue.analytics import store
from retinue.client.core import WORKER_WAIT_SECONDS, ServedName
from retinue.client.errors import validating
from retinue.client.task import TaskHandle
from retinue.client.tasks import Tasks
from retinue.schemas.errors import Conflict, NotFound, RetinueError, Unavailable
from retinue.schemas.payloads.journal import Leftovers, Write, newest_first
from retinue.schemas.undo import GONE, undo_id
from retinue.workflows.policy.masking import Masker


@dataclass(frozen=True)
class PlannedUndo:
    step: str
    call: str
    undo: str
    """The tool that would undo the call, or "" if it has none."""
    is_in_doubt: bool
    """A person would first be asked whether the call, or an earlier try at its undo, has acted."""


class Undos(Tasks):
    async def undo_plan(self, id: str) -> list[PlannedUndo]:
        """List an ended task's writes that are not undone, the newest first. This needs a worker of its team."""
        return await self._plan(await self._leftovers(await self._last_to_undo(id)))

    async def undo(self, id: str, *, by: str) -> TaskHandle:
        """Start a task that undoes the writes of an ended one, and return its handle.

        If such a task is already running, the handle is that task's. `by` names who asked for it.
        """
        last = await self.task(await self._last_to_undo(id))
        if last.id != id and await last.is_running():
            last.attached = True
            return last
        leftovers = await self._leftovers(last.id)
        if not any(planned.undo for planned in await self._plan(leftovers)):
            said = (
                "has left no write that has an undo" if last.id == id else f"has been undone by `{last.id}`"
            )
            raise Conflict(f"`{id}` {said}")
        return await self.start(
            ServedName(await last.team()),
            id=undo_id(last.id),
            tenant=await last.tenant(),
            undo=leftovers.model_copy(update={"by": by}),
        )

    async def _last_to_undo(self, id: str) -> str:
        """The task itself, or the newest one that has tried to undo it."""
        if not await self.has_task(id):
            raise NotFound(f"Temporal has no task `{id}`; a task can be undone only while Temporal keeps it")
        while await self.has_task(undo_id(id)):
            id = undo_id(id)
        return id

    async def _leftovers(self, id: str) -> Leftovers:
        """They come from Temporal, since the ledger has masked what an undo may need."""
        if await (await self.task(id)).is_running():
            raise Conflict(f"`{id}` is still running; wait for it, or cancel it, which undoes its writes")
        handle = (await self.services.temporal()).get_workflow_handle(id)
        try:
            found = await handle.query("leftovers", rpc_timeout=timedelta(seconds=WORKER_WAIT_SECONDS))
        except (RPCError, WorkflowQueryFailedError) as error:
            raise Unavailable(
                "no worker of the task's team answers; start one with `retinue worker PATH`"
            ) from error
        if isinstance(found, str):
            raise RetinueError(found)
        return Leftovers.model_validate(found)

    async def _plan(self, leftovers: Leftovers) -> list[PlannedUndo]:
        entries: list[Write] = []
        for page in (page.entries for page in leftovers.writes.pages):
            assert page.ref is not None
            with validating():
                stored = await store.get(await self.services.database(), page.ref, page.key)
            entries += TypeAdapter(list[Write]).validate_json(stored)
        secrets = Masker.model_validate(leftovers.secrets.model_dump())
        plan: dict[str, PlannedUndo] = {}
        for write in newest_first([*entries, *leftovers.writes.entries], None, None):
            if (outcome := leftovers.outcomes.get(write.identity)) not in GONE:
                call = secrets.text(write.summarize().call)
                is_in_doubt = write.outcome == "in_doubt" or outcome == "undo_in_doubt"
                plan.setdefault(write.identity, PlannedUndo(write.path, call, write.undo, is_in_doubt))
        return list(plan.values())

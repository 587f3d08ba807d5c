"""What a task asks of the worker before its first step, and a conversation before each round."""

import asyncio
from collections.abc import Callable
from functools import lru_cache, partial

from temporalio import activity

from retinue.analytics.database import Database
from retinue.analytics.permits import has_permit
from retinue.analytics.reads import earlier_tasks
from retinue.schemas.base import Mistake
from retinue.schemas.envelope import Error
from retinue.schemas.errors import RetinueError
from retinue.schemas.payloads.calls import Identify, Pin, Pinned, Refresh, Refreshed, YieldWorkflowTask
from retinue.schemas.revision import REVISION
from retinue.schemas.team_file.definition import Definition
from retinue.teams.models import with_model
from retinue.teams.validation import input_refusal

# Temporal gives a workflow task 10 s, and this activity is part of one.
_LEDGER_SECONDS = 5


class Start:
    def __init__(self, definition: Definition, database: Database, new_secret: Callable[[], str]) -> None:
        self._database = database
        self._new_secret = new_secret
        self._written = lru_cache(maxsize=16)(partial(_written, definition))
        self._team = definition.team

    @activity.defn
    async def pin(self, request: Pin) -> Pinned:
        refusal = None
        try:
            definition, version = self._written(request.model)
        except Mistake as mistake:
            (definition, version), refusal = self._written(None), str(mistake)
        if self._team.input_schema and not (refusal or request.is_conversation):
            refusal = await asyncio.to_thread(input_refusal, self._team, request.input)
        id, earlier, id_is_unchecked = str(activity.info().workflow_id), None, False
        if request.checks_id:
            try:
                async with asyncio.timeout(_LEDGER_SECONDS):
                    earlier = await earlier_tasks.find(self._database, id, request.input)
            except (RetinueError, TimeoutError):
                id_is_unchecked = True
        return Pinned(
            definition=definition,
            version=version,
            run_id=await identify(Identify()),
            secret=self._new_secret(),
            revision=REVISION,
            has_permit=request.asks_for_a_permit and await has_permit(self._database, id),
            input_error=Error(code="invalid_input", message=refusal) if refusal else None,
            earlier=earlier,
            id_is_unchecked=id_is_unchecked,
        )

    @activity.defn
    async def refresh(self, request: Refresh) -> Refreshed:
        try:
            definition, version = self._written(request.model)
        except Mistake as mistake:
            refusal = f"the team has changed, and no longer works with this conversation's model: {mistake}"
            return Refreshed(version=request.version, refusal=refusal)
        return Refreshed(version=version, definition=None if version == request.version else definition)


def _written(definition: Definition, model: str | None) -> tuple[str, str]:
    definition = definition if model is None else with_model(definition, model)
    return definition.model_dump_json(exclude_defaults=True), definition.version


@activity.defn
async def identify(_request: Identify) -> str:
    return str(activity.info().workflow_run_id)


@activity.defn
async def breathe(_request: YieldWorkflowTask) -> None:
    """Does nothing. A workflow waits for it in order to end its workflow task."""

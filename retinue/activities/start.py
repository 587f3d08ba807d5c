"""What a task asks of the worker before its first step."""

import asyncio
import secrets
from functools import lru_cache, partial

from temporalio import activity

from retinue.schemas.base import Mistake
from retinue.schemas.calls import Breathe, Identify, Pin, Pinned
from retinue.schemas.definition import Definition
from retinue.schemas.envelope import Error
from retinue.schemas.fields import json_schema
from retinue.teams.models import with_model
from retinue.teams.validation import mismatch


class Start:
    def __init__(self, definition: Definition) -> None:
        self._written = lru_cache(maxsize=16)(partial(_written, definition))
        spec = definition.team.input_schema
        self._input_schema = None if spec is None else json_schema(spec, closed=False)

    @activity.defn
    async def pin(self, request: Pin) -> Pinned:
        error = None
        try:
            definition, version = self._written(request.model)
        except Mistake as mistake:
            (definition, version), error = (
                self._written(None),
                Error(code="invalid_input", message=str(mistake)),
            )
        if (
            self._input_schema
            and not request.is_conversation
            and (reason := await asyncio.to_thread(mismatch, request.input, self._input_schema))
        ):
            error = Error(code="invalid_input", message=f"the input does not match `input_schema`: {reason}")
        return Pinned(
            definition=definition,
            version=version,
            run_id=await identify(Identify()),
            secret=secrets.token_hex(16),
            input_error=error,
        )


def _written(definition: Definition, model: str | None) -> tuple[str, str]:
    definition = definition if model is None else with_model(definition, model)
    return definition.model_dump_json(exclude_defaults=True), definition.version


@activity.defn
async def identify(_request: Identify) -> str:
    return str(activity.info().workflow_run_id)


@activity.defn
async def breathe(_request: Breathe) -> None:
    pass

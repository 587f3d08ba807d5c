"""What a task asks of the worker before its first step."""

import asyncio
import secrets

from temporalio import activity

from retinue.schemas.calls import Breathe, Identify, Pin, Pinned
from retinue.schemas.definition import Definition
from retinue.schemas.envelope import Error
from retinue.schemas.fields import json_schema
from retinue.teams.validation import mismatch


class Start:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition.model_dump_json(exclude_defaults=True)
        self._version = definition.version
        spec = definition.team.input_schema
        self._input_schema = None if spec is None else json_schema(spec, closed=False)

    @activity.defn
    async def pin(self, request: Pin) -> Pinned:
        error = None
        if self._input_schema and (
            reason := await asyncio.to_thread(mismatch, request.input, self._input_schema)
        ):
            error = Error(code="invalid_input", message=f"the input does not match `input_schema`: {reason}")
        return Pinned(
            definition=self._definition,
            version=self._version,
            run_id=await identify(Identify()),
            secret=secrets.token_hex(16),
            input_error=error,
        )


@activity.defn
async def identify(_request: Identify) -> str:
    return str(activity.info().workflow_run_id)


@activity.defn
async def breathe(_request: Breathe) -> None:
    pass

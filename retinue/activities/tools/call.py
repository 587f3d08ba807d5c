"""Runs one attempt of a tool, and reports whether it may have acted."""

import asyncio
import logging
import traceback
from collections.abc import Sequence
from typing import Any

import orjson
from pydantic import ValidationError
from pydantic_core import to_json
from temporalio import activity

from retinue import clock
from retinue.activities.background import Background
from retinue.activities.heartbeats import heartbeating
from retinue.activities.ledger import Ledger
from retinue.activities.memory import Memory
from retinue.activities.tools.cache import ToolCache
from retinue.activities.tools.late_outcomes import report_if_late
from retinue.activities.tools.threads import Crash, Running, StartTool
from retinue.activities.values import Values
from retinue.schemas.errors import Failure, clip
from retinue.schemas.image import Image
from retinue.schemas.limits import EXCERPT_BYTES, TOOL_RESULT_BYTES, in_units
from retinue.schemas.payloads.calls import Fault, ToolReply, ToolRequest
from retinue.schemas.payloads.computations import NormalizeArguments
from retinue.schemas.value import as_text, encode
from retinue.teams.load import LoadedTeam
from retinue.teams.tools.decorator import Tool, ToolContext, ToolError
from retinue.teams.variables import credentials, redacted

log = logging.getLogger("retinue")


class Tools:
    def __init__(
        self,
        team: LoadedTeam,
        ledger: Ledger,
        values: Values,
        memory: Memory,
        writes: Background,
        *,
        has_secrets: bool,
        start_tool: StartTool,
    ) -> None:
        self._start_tool = start_tool
        self._memory = memory
        self._cache = ToolCache()
        self._writes = writes
        self._tools = team.tools
        self._has_secrets = has_secrets
        providers = [
            it.provider for models in team.definition.models.values() for it in models if it.provider
        ]
        self._credentials = credentials(it.api_key_env for it in providers if it.api_key_env)
        self._ledger = ledger
        self._values = values

    @activity.defn
    async def call_tool(self, request: ToolRequest) -> ToolReply:
        return await self._ledger.deliver_during(request, self._attempt(request))

    @activity.defn
    async def understand(self, request: NormalizeArguments) -> ToolReply:
        if request.tool not in self._tools:
            return _failed("permanent", "the worker no longer has it")
        async with heartbeating():
            try:
                arguments = orjson.loads(encode(await self._values.data_of(request.arguments)))
                if takes_images := (tool := self._tools[request.tool]).spec.takes_images:
                    await self._values.load_images(arguments)
                understood = tool.normalize_arguments(arguments)
                if takes_images:
                    await self._values.store_images(understood)
                return ToolReply(result=await self._values.to_value(understood))
            except Exception as error:
                return _wrong_arguments(error)

    async def _attempt(self, request: ToolRequest) -> ToolReply:
        if request.effect == "write" and request.run_id != activity.info().workflow_run_id:
            return _failed(
                "lost", "the workflow was reset, and the run before may have made this call", acted=True
            )
        tool = self._tools.get(request.tool)
        if tool is None or tool.spec.effect != request.effect:
            now = "no longer has it" if tool is None else f"declares it `{tool.spec.effect}`"
            return _failed("permanent", f"the task began with it as `{request.effect}`, and the worker {now}")
        try:
            # A copy, since the tool may change its arguments.
            arguments = orjson.loads(encode(await self._values.data_of(request.arguments)))
            if tool.spec.takes_images:
                await self._values.load_images(arguments)
            keywords = tool.keywords(
                arguments, ToolContext(request.trace_id, request.tenant, request.idempotency_key)
            )
        except Exception as error:
            return _wrong_arguments(error)
        if request.access is not None:
            result, reply = await self._memory.call(request, keywords)
            return reply if reply.fault else await self._carrying(reply, _as_json(result, ()))
        if request.cache is None:
            return await self._run(request, tool, keywords)
        key, began = ToolCache.key(request, arguments), clock.monotonic()
        if cached := self._cache.get(key, request.cache):
            return cached
        if (reply := await self._run(request, tool, keywords)).fault is None:
            self._cache.put(key, began, reply.model_copy(update={"cached_from": request.trace_id}))
        return reply

    async def _run(self, request: ToolRequest, tool: Tool, keywords: dict[str, Any]) -> ToolReply:
        running = self._start_tool(
            lambda: tool.function(**keywords), lambda it: _as_json(it, self._credentials)
        )
        outcome = asyncio.create_task(self._reply(tool, running))
        if request.effect == "write":
            self._writes.start(
                report_if_late(activity.client(), str(activity.info().workflow_id), request, outcome)
            )
        try:
            await asyncio.wait([running.result], timeout=request.timeout)
        except asyncio.CancelledError:
            details = activity.cancellation_details()
            if request.effect != "write":
                outcome.cancel()
            if request.effect != "write" or (details and details.cancel_requested):
                running.abandon()
            raise
        if running.result.done():
            return await (asyncio.shield(outcome) if request.effect == "write" else outcome)
        if request.effect != "write":
            outcome.cancel()
            running.abandon()
        return _failed("timeout", f"it gave no result within {request.timeout:g}s", acted=True)

    async def _reply(self, tool: Tool, running: Running) -> ToolReply:
        try:
            data = await asyncio.shield(running.result)
        except Crash as crash:
            if isinstance(crash.error, ToolError):
                return _failed("permanent", redacted(str(crash.error), self._credentials))
            # The worker does not know a task's secrets, so it logs where such a team's tool failed, and not why.
            error, name = crash.error, type(crash.error).__name__
            lines = (
                [*traceback.format_tb(error.__traceback__), name]
                if self._has_secrets
                else traceback.format_exception(error)
            )
            log.warning("the tool %s raised\n%s", tool.spec.name, redacted("".join(lines), self._credentials))
            return _failed("transient", redacted(f"{name}: {error}", self._credentials), acted=True)
        await self._values.store_images(data)
        return await self._carrying(ToolReply(), data)

    async def _carrying(self, reply: ToolReply, data: Any) -> ToolReply:
        if isinstance(data, Fault):
            return ToolReply(fault=data)
        result = await self._values.to_value(data)
        excerpt = clip(as_text(data), EXCERPT_BYTES) if result.ref else ""
        return reply.model_copy(update={"result": result, "excerpt": excerpt})


def _failed(kind: Any, message: str, *, acted: bool = False) -> ToolReply:
    return ToolReply(fault=Fault(kind=kind, message=clip(message, 2000), may_have_acted=acted))


def _wrong_arguments(error: Exception) -> ToolReply:
    if not isinstance(error, ValidationError):
        return _failed("permanent", f"wrong arguments: {error}")
    wrong = [f"`{'.'.join(map(str, each['loc']))}`: {each['msg']}" for each in error.errors()[:5]]
    return _failed("permanent", f"wrong arguments: {'; '.join(wrong)}")


def _own_words(unknown: Any) -> Any:
    if isinstance(unknown, Image):
        return unknown.inline()
    if str(unknown) == object.__repr__(unknown):
        raise ValueError(f"it holds an object of the class {type(unknown).__name__}")
    return str(unknown)


def _as_json(returned: Any, hidden: Sequence[str]) -> Any:
    """The result as plain data, or the `Fault` of a call that ran well and whose result cannot be kept."""
    try:
        encoded = to_json(returned, inf_nan_mode="null", fallback=_own_words)
        if len(encoded) > TOOL_RESULT_BYTES:
            limit = in_units(TOOL_RESULT_BYTES)
            raise Failure("too_large", f"its result is {in_units(len(encoded))}, and the limit is {limit}")
        data = orjson.loads(redacted(encoded.decode(), hidden) if hidden else encoded)
        encode(data)
    except Failure as failure:
        return Fault(kind="too_large", message=failure.message, may_have_acted=True)
    except ValueError as error:
        return Fault(
            kind="unusable", message=clip(f"its result is not JSON: {error}", 500), may_have_acted=True
        )
    return data

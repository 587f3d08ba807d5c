"""The activities for tools: one attempt at a call, and how a tool would take some arguments."""

from contextlib import suppress
from typing import Any

import orjson
from pydantic import ValidationError
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from retinue import clock
from retinue.activities.background import Background
from retinue.activities.coordination.coordinator import CoordinatorClient
from retinue.activities.heartbeats import heartbeating
from retinue.activities.ledger import Ledger
from retinue.activities.memory import Memory
from retinue.activities.tools.cache import ToolCache
from retinue.activities.tools.pinned import (
    amended,
    are_the_same,
    has_other_parameters,
    suits_only_the_pinned_tool,
    with_pinned_defaults,
)
from retinue.activities.tools.results import Results, fault
from retinue.activities.tools.runs import Call, Runs
from retinue.activities.tools.threads import StartTool
from retinue.activities.values import Values
from retinue.schemas.payloads.calls import Fault, Pinning, ToolReply, ToolRequest
from retinue.schemas.payloads.computations import NormalizeArguments
from retinue.schemas.values.value import Value, encode
from retinue.teams.load import LoadedTeam
from retinue.teams.tools.decorator import Tool, ToolContext
from retinue.teams.tools.resources import OpenResources

_WAS_RESET = "the workflow was reset, and the run before may have made this call"
_NOT_AS_APPROVED = "the tool has changed, and would not get the arguments that were approved"


class _Refused(Exception):
    """The call is not made."""

    def __init__(self, fault: Fault, **details: Any) -> None:
        self.reply = ToolReply(fault=fault, **details)


class Tools:
    def __init__(
        self,
        team: LoadedTeam,
        ledger: Ledger,
        values: Values,
        memory: Memory,
        writes: Background,
        coordinator: CoordinatorClient,
        *,
        results: Results,
        resources: OpenResources,
        start_tool: StartTool,
    ) -> None:
        self._coordinator = coordinator
        self._memory = memory
        self._cache = ToolCache()
        self._tools = team.tools
        self._resources = resources
        self._runs = Runs(start_tool, results, values, writes, coordinator)
        self._ledger = ledger
        self._values = values

    @activity.defn
    async def call_tool(self, request: ToolRequest) -> ToolReply:
        return await self._ledger.deliver_during(request, self._attempt(request))

    @activity.defn
    async def understand(self, request: NormalizeArguments) -> ToolReply:
        async with heartbeating():
            try:
                tool = self._tool(request.tool, request.pinning)
                arguments = await self._load(tool, request.arguments, request.pinning)
                return ToolReply(result=await self._values.to_value(await self._normalize(tool, arguments)))
            except _Refused as refused:
                if request.waits and (why := refused.reply.fault) and why.kind == "unserved":
                    # Temporal tries again, on any of the workers, and its UI shows why.
                    raise ApplicationError(why.message, category=ApplicationErrorCategory.BENIGN) from None
                return refused.reply

    async def _attempt(self, request: ToolRequest) -> ToolReply:
        if request.effect == "write" and request.run_id != activity.info().workflow_run_id:
            return ToolReply(fault=fault("lost", _WAS_RESET, acted=True))
        if refusal := await self._coordinator.refusal_of(request):
            return refusal
        try:
            call = await self._prepare(request)
        except _Refused as refused:
            return refused.reply
        if request.access is not None:
            result, reply = await self._memory.call(request, call.keywords)
            return reply if reply.fault else await self._runs.reply_with(Results().of_return(result), reply)
        if request.cache is None:
            return await self._runs.run(call)
        key, began = ToolCache.key(request, call.arguments), clock.monotonic()
        if cached := self._cache.get(key, request.cache):
            return cached
        if (reply := await self._runs.run(call)).fault is None:
            self._cache.put(key, began, reply.model_copy(update={"cached_from": request.trace_id}))
        return reply

    async def _prepare(self, request: ToolRequest) -> Call:
        tool = self._tool(request.tool, request.pinning)
        if tool.spec.effect != request.effect:
            raise _Refused(
                fault(
                    "permanent",
                    f"the task began with it as `{request.effect}`, and the worker declares it `{tool.spec.effect}`",
                )
            )
        arguments = await self._load(tool, request.arguments, request.pinning)
        if request.approved is not None:
            arguments = await self._as_approved(tool, arguments, request.approved)
        elif (
            request.is_covered and request.pinning and has_other_parameters(tool, request.pinning.parameters)
        ):
            raise await self._changed(await self._normalize(tool, arguments))
        context = ToolContext(request.trace_id, request.tenant, request.idempotency_key, request.private)
        try:
            return Call(
                request,
                tool,
                arguments,
                context,
                tool.keywords(arguments, context)
                | tool.attempt_keywords(request)
                | self._resources.keywords(tool.resources),
            )
        except Exception as error:
            raise _wrong_arguments(error) from None

    def _tool(self, name: str, pinning: Pinning | None) -> Tool:
        if (tool := self._tools.get(name)) is None:
            raise _Refused(fault("unserved" if pinning else "permanent", "the worker does not have it"))
        if pinning and tool.spec.effect != pinning.effect:
            raise _Refused(
                fault("unserved", f"the worker declares it `{tool.spec.effect}`, not `{pinning.effect}`")
            )
        return tool

    async def _load(self, tool: Tool, given: Value, pinning: Pinning | None) -> dict[str, Any]:
        """A copy of the arguments, since the tool may change them, with their files and the pinned defaults."""
        pinned = pinning.parameters if pinning else None
        try:
            data = await self._values.data_of(given)
            arguments: dict[str, Any] = orjson.loads(encode(with_pinned_defaults(tool, pinned, data)))
            if tool.spec.takes_files:
                await self._values.load_files(arguments)
        except Exception as error:
            raise _wrong_arguments(error) from None
        if suits_only_the_pinned_tool(tool, pinned, data, arguments):
            raise _Refused(fault("unserved", "the worker has it with other parameters"))
        return arguments

    async def _normalize(self, tool: Tool, arguments: dict[str, Any]) -> Any:
        try:
            normalized = orjson.loads(encode(tool.normalize_arguments(arguments)))
            if tool.spec.takes_files:
                await self._values.store_files(normalized)
        except Exception as error:
            raise _wrong_arguments(error) from None
        return normalized

    async def _as_approved(self, tool: Tool, arguments: dict[str, Any], shown: Value) -> dict[str, Any]:
        """Arguments that this tool takes as the person saw them. If there are none, the person is asked again."""
        approved, normalized = await self._values.data_of(shown), await self._normalize(tool, arguments)
        if normalized == approved:
            return arguments
        # This one has each list in the approved order, so only a set can still come out in another.
        candidate: dict[str, Any] = orjson.loads(encode(amended(arguments, normalized, approved)))
        with suppress(_Refused):
            if are_the_same(await self._normalize(tool, candidate), approved):
                return candidate
        if are_the_same(normalized, approved):
            return arguments
        raise await self._changed(normalized)

    async def _changed(self, normalized: Any) -> _Refused:
        return _Refused(fault("changed", _NOT_AS_APPROVED), result=await self._values.to_value(normalized))


def _wrong_arguments(error: Exception) -> _Refused:
    if not isinstance(error, ValidationError):
        return _Refused(fault("permanent", f"wrong arguments: {error}"))
    wrong = [f"`{'.'.join(map(str, each['loc']))}`: {each['msg']}" for each in error.errors()[:5]]
    return _Refused(fault("permanent", f"wrong arguments: {'; '.join(wrong)}"))

"""An MCP server at which each team is a tool. It has no tool that answers a hold."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext

from retinue.client import Client, TaskHandle
from retinue.client.errors import validating
from retinue.console import service
from retinue.console.access import Caller
from retinue.console.protocols.repeats import EqualRequests
from retinue.schemas.envelope import Envelope
from retinue.schemas.errors import NotFound, RetinueError, suggest
from retinue.schemas.stream import StreamEvent
from retinue.schemas.team_file.answers import answering_steps
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.team_file.fields import JsonSchema, json_schema
from retinue.schemas.team_file.steps import AgentStep
from retinue.schemas.values.value import as_text, digest, encode_given

STATUS_TOOL = "retinue_task_status"

_STATUS_INPUT = {"type": "object", "properties": {"task_id": {"type": "string"}}, "required": ["task_id"]}
_UNFINISHED = {
    "waiting": "It waits for a person, and you cannot approve it.",
    "running": "It is still at work.",
}
# Many hosts give a call up after a minute.
_LONGEST_CALL_SECONDS = 50


@dataclass
class TeamTools:
    client: Client
    caller: Caller
    tenant: str
    teams: Callable[[], Awaitable[list[Definition]]]

    def server(self) -> Server[Any]:
        return Server(
            "retinue", version=version("retinue"), on_list_tools=self._list, on_call_tool=self._call
        )

    async def _list(self, _context: ServerRequestContext[Any], _params: Any) -> types.ListToolsResult:
        status = types.Tool(
            name=STATUS_TOOL,
            description="Says how a task that was running or waiting stands now, with its result if it has one.",
            input_schema=_STATUS_INPUT,
            output_schema=_output_schema({}),
            annotations=types.ToolAnnotations(read_only_hint=True),
        )
        return types.ListToolsResult(tools=[*map(_tool_of, await self.teams()), status])

    async def _call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        arguments = params.arguments or {}
        try:
            if params.name == STATUS_TOOL:
                id = as_text(arguments.get("task_id", "?"))
                found = await service.own_task(self.client, self.caller, id, "mcp", self.tenant)
                return _result(found.trace_id, found.status, found.result)
            return await _follow(context, await self._start(params.name, arguments))
        except RetinueError as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)

    async def _start(self, name: str, arguments: dict[str, Any]) -> TaskHandle:
        teams = {_name_of(definition): definition for definition in await self.teams()}
        if (definition := teams.get(name)) is None:
            raise NotFound(f"there is no tool `{name}`; {suggest(name, teams)}")
        if not _takes_fields(definition) and arguments.keys() != {"input"}:
            raise RetinueError(f"`{name}` takes one argument, `input`")
        team, input = definition.team.name, arguments if _takes_fields(definition) else arguments["input"]
        with validating():
            encode_given(input)
        await service.check_input(definition, input)
        # A host that gives a call up often makes it again, while the first task goes on.
        equal = EqualRequests(self.client, self.caller.name, "mcp", team, digest(self.tenant, input))
        return await equal.start("running" if definition.can_write else "never", input, tenant=self.tenant)


async def _follow(context: ServerRequestContext[Any], task: TaskHandle) -> types.CallToolResult:
    """The first report has the task's id, so that a caller whose connection breaks can ask after it."""
    await context.session.report_progress(count := 0, message=f"Started the task {task.id}")
    with suppress(TimeoutError):
        async with asyncio.timeout(_LONGEST_CALL_SECONDS), aclosing(task.stream()) as events:
            async for event in events:
                if event.kind == "hold":
                    return _result(task.id, "waiting", None)
                if isinstance(event.result, Envelope):
                    return _result(task.id, event.result.status, event.result)
                if message := _progress_of(event):
                    await context.session.report_progress(count := count + 1, message=message)
    return _result(task.id, "running", None)


def _progress_of(event: StreamEvent) -> str:
    if event.kind == "tool_call":
        return f"{event.step} called {event.tool}: {event.status}"
    return f"{event.step}: {event.status or 'started'}" if event.step else ""


def _result(id: str, status: str, envelope: Envelope | None) -> types.CallToolResult:
    said: dict[str, Any] = {"task_id": id, "status": status}
    if envelope is None:
        said["message"] = (
            f"{_UNFINISHED.get(status, '')} Do not start it again: ask `{STATUS_TOOL}` later.".strip()
        )
    elif status == "success":
        said["result"] = envelope.data
    else:
        error = envelope.error
        said["message"] = f"{error.code}: {error.message}" if error else f"The task was {status}."
    if envelope and envelope.meta.warnings:
        said["warnings"] = envelope.meta.warnings
    is_error = envelope is not None and status != "success"
    return types.CallToolResult(
        content=[types.TextContent(text=as_text(said))], structured_content=said, is_error=is_error
    )


def _tool_of(definition: Definition) -> types.Tool:
    team, schema = definition.team, definition.team.input_json_schema
    if not _takes_fields(definition):
        schema = {"type": "object", "properties": {"input": schema}, "required": ["input"]}
    return types.Tool(
        name=_name_of(definition),
        title=team.name,
        description=team.description or f"Gives a task to the team {team.name}.",
        input_schema=schema,
        output_schema=_output_schema(_result_schema(definition)),
        annotations=types.ToolAnnotations(read_only_hint=not definition.can_write),
    )


def _name_of(definition: Definition) -> str:
    """Many hosts take only ASCII letters, digits, `_` and `-` in a tool's name."""
    name = definition.team.name
    is_plain = re.fullmatch("[A-Za-z0-9_-]{1,64}", name) and name != STATUS_TOOL
    return name if is_plain else f"{re.sub('[^A-Za-z0-9_-]', '_', name)[:55]}_{digest(name)[:8]}"


def _takes_fields(definition: Definition) -> bool:
    return definition.team.input_json_schema.get("type") == "object"


def _result_schema(definition: Definition) -> JsonSchema:
    """The schema of the last step's agent, if the team's result is certain to be that agent's answer."""
    team, last = definition.team, definition.team.flow[-1]
    is_certain = team.output is None and team.fallback is None and last.when is None
    if not (is_certain and isinstance(last, AgentStep) and last.id in answering_steps(team)):
        return {}
    spec = definition.agents[last.agent].answer_spec()
    return {"type": "string"} if spec is None else json_schema(spec, closed=False)


def _output_schema(result: JsonSchema) -> JsonSchema:
    properties = {
        "task_id": {"type": "string"},
        "status": {
            "type": "string",
            "description": "success, waiting, running, failed, rejected or cancelled",
        },
        "result": result,
        "message": {"type": "string"},
        "warnings": {"type": "array", "items": {"type": "string"}},
    }
    return {"type": "object", "properties": properties, "required": ["task_id", "status"]}

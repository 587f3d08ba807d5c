"""Gathers a team's tools: the built-in ones, those of its files, and those of its MCP servers."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from retinue.schemas.base import Location, Mistake
from retinue.schemas.errors import suggest
from retinue.schemas.team_file.team import Team
from retinue.teams.check import Report
from retinue.teams.document import Source
from retinue.teams.problems import TeamError
from retinue.teams.python.built import Built
from retinue.teams.tools.decorator import Tool, built_in, load_tools
from retinue.teams.tools.memory_tools import MEMORY_TOOLS, memory_tool
from retinue.teams.tools.wait_tools import wait_tools


def tools_for(team: Team, source: Source, report: Report) -> dict[str, Tool]:
    folder = source.path.parent
    found: dict[Location, Sequence[Tool]] = {
        (): built_in() + (source.tools if isinstance(source, Built) else [])
    }
    at: Location = ()
    try:
        for name, at in _files_of(team, source).items():
            if not (folder / name).is_file():
                remedy = suggest(name, sorted(file.name for file in folder.glob("*.py")), "create it")
                raise Mistake(f"there is no file `{name}`", remedy)
            found[at] = load_tools(folder / name)
        for name, server in team.mcp.items():
            from retinue.teams.tools import mcp

            at = ("mcp", name)
            found[at] = offered = mcp.tools_of(name, server, folder.resolve())
            used = set(team.tools_used())
            if effects := mcp.suggested_effects(server, (it for it in offered if it.spec.name in used)):
                problem = f"`{name}` says that some tools are safe to call again, and they count as writes"
                report.warn(at, problem, f"if you trust it, add `effects: {{{effects}}}`", "mcp_hints")
    except Mistake as mistake:
        raise TeamError(source.problem(mistake, at)) from None

    tools: dict[str, Tool] = {}
    declared = [(at, tool) for at, listed in found.items() for tool in listed]
    known = [(tool.spec.name, _origin(tool)) for _, tool in declared]
    # An undo that is given as a function need not be listed.
    undos = [(at, tool.undo) for at, tool in declared if tool.undo]
    unlisted = [(at, undo) for at, undo in undos if (undo.spec.name, _origin(undo)) not in known]
    for at, tool in declared + unlisted:
        # One file may import a tool from another, which runs the same code a second time.
        if _origin(tools.setdefault(tool.spec.name, tool)) != _origin(tool):
            report.error(at, f"two tools are named `{tool.spec.name}`", "rename one")
        if tool.is_isolated and tool.file is None:
            problem = f"`{tool.spec.name}` is isolated, and another process cannot load it"
            report.error(at, problem, "list its file in `tool_files`, and refer to the tool by name")
    names = team.tools_used()
    waiting = {name: tool for name, tool in wait_tools().items() if name in names}
    return {name: memory_tool(name) for name in names if name in MEMORY_TOOLS} | waiting | tools


def _files_of(team: Team, source: Source) -> dict[str, Location]:
    """The Python files to run. That of a code step's function may declare tools too."""
    files: dict[str, Location] = {name: ("tool_files", index) for index, name in enumerate(team.tool_files)}
    for at, step in team.code_steps():
        is_run = any(Path(name) == Path(step.file) for name in files)
        if not (is_run or (isinstance(source, Built) and step.run in source.functions)):
            files[step.file] = (*at, "run")
    return files


def _origin(tool: Tool) -> tuple[Any, ...]:
    code = getattr(inspect.unwrap(tool.function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (tool.function,)

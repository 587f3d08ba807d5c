"""Retinue runs teams of LLM agents as durable, budgeted Temporal workflows, with a ledger in ClickHouse."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from retinue.client import Client as Client
    from retinue.client import TaskHandle as TaskHandle
    from retinue.client import run as run
    from retinue.console.app import api as api
    from retinue.documents.document import Document as Document
    from retinue.functions.context import AgentError as AgentError
    from retinue.functions.context import Context as Context
    from retinue.memory.embedders import embed as embed
    from retinue.schemas.envelope import Envelope as Envelope
    from retinue.schemas.errors import RetinueError as RetinueError
    from retinue.schemas.hold import Hold as Hold
    from retinue.schemas.memory import Hit as Hit
    from retinue.schemas.stream import StreamEvent as StreamEvent
    from retinue.schemas.values.image import Image as Image
    from retinue.teams.load import load_team as load_team
    from retinue.teams.problems import TeamError as TeamError
    from retinue.teams.python.builder import Agent as Agent
    from retinue.teams.python.builder import Team as Team
    from retinue.teams.python.builder import approval as approval
    from retinue.teams.python.builder import ask as ask
    from retinue.teams.python.builder import call as call
    from retinue.teams.python.builder import chain as chain
    from retinue.teams.python.builder import code as code
    from retinue.teams.python.builder import fail as fail
    from retinue.teams.python.builder import for_each as for_each
    from retinue.teams.python.builder import grant as grant
    from retinue.teams.python.builder import handoff as handoff
    from retinue.teams.python.builder import parallel as parallel
    from retinue.teams.python.builder import publish as publish
    from retinue.teams.python.builder import repeat as repeat
    from retinue.teams.python.builder import sleep as sleep
    from retinue.teams.python.builder import subteam as subteam
    from retinue.teams.python.builder import supervisor as supervisor
    from retinue.teams.python.builder import switch as switch
    from retinue.teams.python.builder import team as team
    from retinue.teams.python.builder import wait_for as wait_for
    from retinue.teams.tools.decorator import ToolContext as ToolContext
    from retinue.teams.tools.decorator import ToolError as ToolError
    from retinue.teams.tools.decorator import tool as tool
    from retinue.teams.tools.resources import resource as resource
    from retinue.temporal.encryption import data_converter as data_converter

# Each is imported on first use, so that `retinue check` does not wait for Temporal's SDK.
_MODULES = {
    "AgentError": "functions.context",
    "Client": "client",
    "Context": "functions.context",
    "Document": "documents.document",
    "Envelope": "schemas.envelope",
    "Hit": "schemas.memory",
    "Image": "schemas.values.image",
    "Hold": "schemas.hold",
    "RetinueError": "schemas.errors",
    "StreamEvent": "schemas.stream",
    "TaskHandle": "client",
    "TeamError": "teams.problems",
    "ToolContext": "teams.tools.decorator",
    "ToolError": "teams.tools.decorator",
    "api": "console.app",
    "data_converter": "temporal.encryption",
    "embed": "memory.embedders",
    "load_team": "teams.load",
    "resource": "teams.tools.resources",
    "run": "client",
    "tool": "teams.tools.decorator",
    **dict.fromkeys(
        ["Agent", "Team", "grant", "ask", "call", "chain", "parallel", "switch"], "teams.python.builder"
    ),
    **dict.fromkeys(["for_each", "repeat", "approval", "fail", "wait_for", "sleep"], "teams.python.builder"),
    **dict.fromkeys(["supervisor", "handoff", "subteam", "publish", "code", "team"], "teams.python.builder"),
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'retinue' has no attribute {name!r}")
    return getattr(import_module(f"retinue.{_MODULES[name]}"), name)

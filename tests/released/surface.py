"""Every name that a user's program can rely on, with what it takes."""

import inspect
import json
import re
from typing import get_args

import typer.main
from pydantic import BaseModel

import retinue
import retinue.testing
from retinue import settings
from retinue.cli import app
from retinue.client.conversations import Conversation
from retinue.client.memory import Memory
from retinue.console.app import console
from retinue.schemas.envelope import Error, Meta, Progress, TaskRequest, TaskStatus
from retinue.schemas.errors import ErrorCode
from retinue.schemas.hold import Answer, Decision, HoldKind
from retinue.schemas.ledger.event import EventKind
from retinue.teams.expressions.library import FILTERS, TESTS
from retinue.teams.json_schema import team_schema
from retinue.testing import fixtures
from retinue.workflows.shared.team_coordinator import CoordinatorState
from retinue.workflows.state.task_state import TaskState
from retinue.workflows.task import Task

FASTAPIS_OWN = ("ValidationError", "HTTPValidationError")


def entry(names=(), ordered=(), required=()):
    return {"names": sorted(names), "ordered": list(ordered), "required": sorted(required)}


def breaks(released, now):
    """A later version may add names, as long as it requires none."""
    for name, old in released.items():
        if (new := now.get(name)) is None:
            yield f"{name} is gone"
            continue
        yield from (f"{name} has lost {it}" for it in old["names"] if it not in new["names"])
        yield from (f"{name} now requires {it}" for it in new["required"] if it not in old["required"])
        if new["ordered"][: len(old["ordered"])] != old["ordered"]:
            yield f"{name} takes its arguments in another order"


def state_fields():
    """The fields of each part of the state that a workflow carries through continue-as-new."""
    schemas = [it.model_json_schema() for it in (TaskState, CoordinatorState)]
    shapes = [it for schema in schemas for it in [schema, *schema["$defs"].values()]]
    return sorted({" ".join(sorted(it["properties"])) for it in shapes if it.get("properties")})


def surface():
    found = {
        "filters": entry(FILTERS),
        "tests": entry(TESTS),
        "statuses": entry(get_args(TaskStatus)),
        "error codes": entry(get_args(ErrorCode)),
        "kinds of hold": entry(get_args(HoldKind)),
        "decisions": entry(get_args(Decision)),
        "kinds of event": entry(get_args(EventKind)),
        "variables": entry(re.findall(r'"([A-Z]+_[A-Z_]+)"', inspect.getsource(settings))),
        "fixtures": entry(re.findall(r"@pytest.fixture.*\ndef (\w+)", inspect.getsource(fixtures))),
    }
    for module in (retinue, retinue.testing):
        for name in module.__all__:
            found |= _python(f"{module.__name__}.{name}", getattr(module, name))
    for reached in (Conversation, Memory, Meta, Error, Progress, TaskRequest, Answer, Task):
        found |= _python(reached.__name__, reached)
    found |= _commands("retinue", typer.main.get_command(app))
    api = console(retinue.Client()).openapi()
    for path, methods in api["paths"].items():
        for method, route in methods.items():
            taken = route.get("parameters", [])
            found[f"{method.upper()} {path}"] = entry(
                [it["name"] for it in taken], required=[it["name"] for it in taken if it["required"]]
            )
    team = json.loads(team_schema())
    for prefix, shapes in [
        ("API", {name: it for name, it in api["components"]["schemas"].items() if name not in FASTAPIS_OWN}),
        ("team file", team["$defs"] | {"Team": team}),
    ]:
        for name, shape in shapes.items():
            found[f"{prefix}: {name}"] = entry(
                shape.get("properties", ()), required=shape.get("required", ())
            )
    return found


def _python(name, thing):
    if not inspect.isclass(thing):
        return {name: _signature(thing)}
    if issubclass(thing, BaseModel):
        return {name: entry(thing.model_fields)}
    members = {key: getattr(thing, key) for key in dir(thing) if key == "__init__" or key[0] != "_"}
    ours = {
        key: it
        for key, it in members.items()
        if getattr(getattr(it, "fget", it), "__module__", "").startswith("retinue")
    }
    methods = {f"{name}.{key}": _signature(it) for key, it in ours.items() if inspect.isroutine(it)}
    return {name: entry([*ours, *getattr(thing, "__dataclass_fields__", ())])} | methods


def _signature(function):
    taken = [
        it
        for it in inspect.signature(function).parameters.values()
        if it.name != "self" and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
    ]
    return entry(
        [it.name for it in taken],
        [it.name for it in taken if it.kind != it.KEYWORD_ONLY],
        [it.name for it in taken if it.default is it.empty],
    )


def _commands(name, command):
    options = [flag for it in command.params if it.param_type_name == "option" for flag in it.opts]
    arguments = [it.name for it in command.params if it.param_type_name == "argument"]
    found = {name: entry(options, arguments, [it.name for it in command.params if it.required])}
    for word, inner in getattr(command, "commands", {}).items():
        found |= _commands(f"{name} {word}", inner)
    return found

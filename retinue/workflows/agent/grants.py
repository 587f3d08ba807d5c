"""An agent's grants: the tools that it is offered, and what a grant makes of one of its calls."""

from typing import Any

import orjson

from retinue.schemas.errors import Failure
from retinue.schemas.limits import NESTING_LEVELS
from retinue.schemas.payloads.computations import Join
from retinue.schemas.payloads.transcript import RequestedCall, ToolOffer
from retinue.schemas.team_file.agent import Agent, Grant
from retinue.schemas.team_file.definition import Definition, ToolSpec
from retinue.schemas.values.value import Value, encode
from retinue.workflows.calls.arguments import Arguments
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import decide, evaluate, join_values, make_value


def tool_offers(definition: Definition, agent: Agent) -> list[ToolOffer]:
    return [_offer(definition.tools[grant.tool], grant) for grant in agent.tools]


def grant_for(definition: Definition, agent: Agent, requested: RequestedCall) -> Grant | None:
    for grant in agent.tools:
        if requested.name in (grant.tool, definition.tools[grant.tool].wire_name):
            return grant
    return None


def is_plain_read(definition: Definition, grant: Grant) -> bool:
    spec = definition.tools[grant.tool]
    return spec.effect == "read" and not (grant.approval or spec.approval or spec.waits)


async def bind(
    scope: Scope, grant: Grant, chosen: Value | dict[str, Any], visible: dict[str, Value]
) -> Arguments:
    """Add the arguments that the grant binds. `visible` has the step's `args` and `previous`."""
    spec, bound = scope.definition.tools[grant.tool], await evaluate(scope, grant.bind, **visible)
    own = chosen if isinstance(chosen, Value) else await make_value(scope, chosen)
    given = await join_values(scope, Join(mappings=[own, bound]))
    scope.learn_from("", given, is_secret=spec.sensitive)
    return Arguments(scope, spec, given)


async def needs_approval(scope: Scope, grant: Grant, call: Value, visible: dict[str, Value]) -> bool:
    """Whether the grant's `approval` condition holds. One that cannot be evaluated counts as true."""
    try:
        return bool(grant.approval and await decide(scope, "approval", grant.approval, call=call, **visible))
    except Failure:
        return True


def arguments_of(requested: RequestedCall) -> dict[str, Any] | None:
    """The arguments that the model chose, or None if they are not a JSON object within the limits."""
    try:
        arguments = orjson.loads(requested.arguments.strip() or "{}")
        encode(arguments, NESTING_LEVELS)
    except (orjson.JSONDecodeError, Failure):
        return None
    return arguments if isinstance(arguments, dict) else None


def _offer(spec: ToolSpec, grant: Grant) -> ToolOffer:
    """The model is not told of the bound parameters."""
    properties = {
        name: part for name, part in spec.parameters["properties"].items() if name not in grant.bind
    }
    required = [name for name in spec.required if name not in grant.bind]
    parameters = spec.parameters | {"properties": properties, "required": required}
    return ToolOffer(name=spec.wire_name, description=spec.description, parameters=parameters)

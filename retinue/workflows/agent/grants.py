"""An agent's grants: the tools that it is offered, and the grant under which a call of its falls."""

from typing import Any

import orjson

from retinue.schemas.errors import Failure
from retinue.schemas.limits import NESTING_LEVELS
from retinue.schemas.payloads.transcript import RequestedCall, ToolOffer
from retinue.schemas.team_file.agent import Agent, Grant
from retinue.schemas.team_file.definition import Definition, ToolSpec
from retinue.schemas.value import encode


def tool_offers(definition: Definition, agent: Agent) -> list[ToolOffer]:
    return [_offer(definition.tools[grant.tool], grant) for grant in agent.tools]


def grant_for(definition: Definition, agent: Agent, requested: RequestedCall) -> Grant | None:
    for grant in agent.tools:
        if requested.name in (grant.tool, definition.tools[grant.tool].wire_name):
            return grant
    return None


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

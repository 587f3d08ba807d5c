"""What an approver may correct in a call, and how the agent is told of it."""

from typing import Any

from retinue.schemas.team_file.agent import Grant
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.value import as_text
from retinue.workflows.state.frames import Call
from retinue.workflows.state.scope import Scope


def schema_for(scope: Scope, call: Call, spec: ToolSpec, grant: Grant | None) -> JsonSchema | None:
    """The parameters that are not bound. A call that may have been made already has to stay the same call."""
    if scope.state.revision == 1 or spec.layer or call.attempts.made or call.may_have_acted:
        return None
    bound = grant.bind if grant else {}
    free = {name: part for name, part in spec.parameters["properties"].items() if name not in bound}
    return spec.parameters | {"properties": free, "required": []}


def as_told(correction: dict[str, Any]) -> str:
    """The note that goes before the call's result."""
    if not correction:
        return ""
    return f"[The approver changed these arguments, and the call was made with them: {as_text(correction)}]\n"

"""What a team that is written in Python knows beyond its definition: the classes of its answers."""

from collections.abc import Mapping
from typing import Any, get_type_hints

from retinue.schemas.team_file.steps import AgentStep, RunStep, SupervisorStep, TeamStep, ToolStep
from retinue.schemas.team_file.team import Team
from retinue.schemas.values.instances import has_class
from retinue.schemas.values.round_trip import adapter_of, lost_field
from retinue.teams.functions import Function
from retinue.teams.tools.decorator import Tool

# The kinds of pydantic core schema whose rules a JSON Schema states in full.
_PLAIN = {
    *(
        "any",
        "none",
        "bool",
        "int",
        "float",
        "str",
        "literal",
        "enum",
        "list",
        "dict",
        "union",
        "tagged-union",
    ),
    *("nullable", "default", "model", "model-fields", "model-field", "definitions", "definition-ref"),
    "date",
}


def has_validators(annotation: Any) -> bool:
    """Whether the class may refuse an answer that fits its JSON Schema."""
    return _goes_beyond_json_schema(adapter_of(annotation).core_schema)


def return_type_of(tool: Tool) -> Any:
    """A tool's return annotation if that has a pydantic class or a dataclass in it. Any other result stays JSON."""
    hint = get_type_hints(tool.function).get("return") if tool.spec.returns else None
    return hint if has_class(hint) else Any


def output_type_of(
    team: Team,
    answers: Mapping[str, Any],
    functions: Mapping[str, Function],
    tools: Mapping[str, Tool],
    sub_teams: Mapping[str, Any],
) -> Any:
    """The type of the task's result, if that is always the last step's."""
    if team.output is not None or team.fallback is not None or (last := team.flow[-1]).when is not None:
        return Any
    match last:
        case AgentStep() | SupervisorStep():
            return answers.get(last.subject, Any)
        case RunStep():
            return functions[last.run].output_type
        case ToolStep():
            returned = return_type_of(tools[last.tool])
            return Any if lost_field(returned) else returned
        case TeamStep():
            return sub_teams[last.team]
    return Any


def _goes_beyond_json_schema(core: Any) -> bool:
    if not isinstance(core, dict):
        return isinstance(core, list | tuple) and any(map(_goes_beyond_json_schema, core))
    is_special = isinstance(kind := core.get("type"), str) and kind not in _PLAIN
    parts = [part for key, part in core.items() if key not in ("default", "metadata", "serialization")]
    return (
        is_special
        or bool(core.get("post_init") or core.get("custom_init"))
        or _goes_beyond_json_schema(parts)
    )

"""Builds the schemas of a turn's answer, with the lists of `one_of` filled in."""

from dataclasses import dataclass
from typing import Any

from retinue.schemas.errors import Failure
from retinue.schemas.team_file.fields import JsonSchema, allowing, json_schema
from retinue.schemas.values.value import Value, canonical
from retinue.teams.expressions.syntax import bare
from retinue.workflows.agent import roles
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Turn
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import evaluate, load_data


@dataclass(frozen=True)
class OutputSchemas:
    judged_by: JsonSchema | None
    asked_for: JsonSchema | None
    """What the model is sent. It may be narrower, and may allow a form, such as a handoff, instead."""


async def build_schemas(
    scope: Scope, step: Assignment, turn: Turn, visible: dict[str, Value]
) -> OutputSchemas:
    if (form := step.form) and form.required:
        return OutputSchemas(form.schema, form.schema)
    agent = scope.definition.agents[step.agent]
    judged, asked = (roles.answer_spec(agent, turn, as_asked=as_asked) for as_asked in (False, True))
    schema = await _fill_in(scope, judged, visible)
    asked_for = schema if judged == asked else await _fill_in(scope, asked, visible)
    return OutputSchemas(
        schema, {"anyOf": [asked_for, form.schema]} if form and schema and form.offered else asked_for
    )


async def _fill_in(scope: Scope, spec: Any, visible: dict[str, Value]) -> JsonSchema | None:
    if spec is None:
        return None
    computed: dict[str, JsonSchema] = {}
    json_schema(spec, one_of=lambda expression, _at: computed.setdefault(expression, {}))
    for expression in computed:
        values = await load_data(scope, await evaluate(scope, expression, **visible), "the list of `one_of`")
        if not (isinstance(values, list) and values):
            raise Failure(
                "expression_error", f"`one_of: {bare(expression)}` gives no list of values to choose from"
            )
        computed[expression] = allowing(list({canonical(value): value for value in values}.values()))
    return json_schema(spec, one_of=lambda expression, _at: computed[expression])

"""Checks that each undo can be called with what the write that it undoes will have."""

from collections.abc import Iterator

from retinue.schemas.base import Location
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.team_file.steps import ToolStep
from retinue.schemas.team_file.team import Team
from retinue.schemas.undo import RESULT
from retinue.schemas.values.round_trip import adapter_of, lost_field
from retinue.teams.check.agents import suggest_tool
from retinue.teams.check.arguments import faults_of_step
from retinue.teams.check.report import Report
from retinue.teams.expressions.shapes import mapping_of, shape_of_schema
from retinue.teams.tools.decorator import Tool
from retinue.teams.validation import subschemas


def check_undos(team: Team, tools: dict[str, Tool], report: Report) -> None:
    specs = {name: tool.spec for name, tool in tools.items()}
    for at, name, own in _uses(team):
        if (spec := specs.get(name)) is None or (undo := own or spec.undo) is None:
            continue
        at = (*at, "undo") if own else at
        if at[0] == "finally":
            if own:
                report.error(at, "nothing in `finally` is undone", "remove `undo`")
        elif undo not in tools:
            report.error(at, f"unknown tool `{undo}`, as the undo of `{name}`", suggest_tool(undo, specs))
        elif spec.layer or specs[undo].layer:
            report.error(at, "a memory tool can neither have an undo nor be one", "remove `undo`")
        elif not spec.acts:
            report.error(at, f"`{name}` changes nothing, so there is nothing to undo", "remove `undo`")
        elif not specs[undo].acts:
            report.error(at, f"`{undo}` changes nothing, so it cannot undo `{name}`", "correct its `effect`")
        elif undo == name:
            report.error(at, f"`{name}` would only be called again", "name the tool that reverses it")
        else:
            _check_arguments(spec, tools[undo], at, report)
            if spec.key:
                report.warn(
                    at,
                    f"tasks with the same `{spec.key}` send `{name}` the same idempotency key, "
                    f"so `{undo}` in one task would undo the write of another",
                    f"remove `key=` from `{name}`",
                    "shared_key",
                )


def _uses(team: Team) -> Iterator[tuple[Location, str, str | None]]:
    for at, role in team.roles():
        yield from (((*at, "tools", n), it.tool, it.undo) for n, it in enumerate(role.tools))
    yield from ((at, step.tool, step.undo) for at, step in team.steps() if isinstance(step, ToolStep))


def _check_arguments(spec: ToolSpec, undo: Tool, at: Location, report: Report) -> None:
    name = undo.spec.name
    if RESULT in spec.parameter_names and RESULT in undo.spec.parameter_names:
        problem = (
            f"`{name}` would take `{RESULT}` for the result of `{spec.name}`, which has such a parameter"
        )
        report.error(at, problem, "rename that parameter")
    if RESULT in undo.spec.parameter_names and (lost := _lost_from_result(undo)):
        problem = f"`{name}` would not get the whole result of `{spec.name}`, because {lost}"
        report.error(at, problem, f"annotate `{RESULT}` as a dict, or with a class that lacks that field")
    if missing := [it for it in undo.spec.required if it not in (*spec.parameter_names, RESULT)]:
        offered = ", ".join(f"`{it}`" for it in [*spec.parameter_names, RESULT])
        problem = f"`{name}` needs `{missing[0]}`, which a call of `{spec.name}` does not have"
        report.error(at, problem, f"an undo of it can take {offered}")
        return
    fields = dict(shape_of_schema(spec.parameters, has_defaults=True).fields)
    given = mapping_of(fields | {RESULT: shape_of_schema(spec.returns, has_defaults=True)})
    for fault in faults_of_step(undo, given):
        if fault.is_certain:
            report.error(at, f"as the undo of `{spec.name}`, {fault.problem}", "give both the same type")


def _lost_from_result(undo: Tool) -> str | None:
    annotation = undo.annotation_of(RESULT)
    if any(part.get("writeOnly") for part in subschemas(adapter_of(annotation).json_schema())):
        return "pydantic writes a secret as asterisks"
    return lost_field(annotation)

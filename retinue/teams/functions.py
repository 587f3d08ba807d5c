"""Finds the function of each code step, and reads its signature."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_type_hints

from pydantic import PydanticUserError

from retinue.schemas.base import Mistake
from retinue.schemas.errors import suggest
from retinue.schemas.team_file.steps import RunStep
from retinue.schemas.team_file.team import Team
from retinue.schemas.values.round_trip import adapter_of, lost_field
from retinue.teams.check import Report
from retinue.teams.document import Source
from retinue.teams.python.built import Built
from retinue.teams.tools.modules import module_of
from retinue.teams.tools.resources import Resource, resource_in


@dataclass(frozen=True)
class Function:
    call: Callable[..., Any]
    input_type: Any
    output_type: Any
    resources: dict[str, Resource]

    @classmethod
    def of(cls, call: Any, name: str) -> "Function":
        if not inspect.iscoroutinefunction(call):
            raise Mistake(f"`{name}` is not an async function", "write `async def NAME(context, input)`")
        try:
            hints = get_type_hints(call, include_extras=True)
        except NameError as error:
            raise Mistake(f"an annotation of `{name}` cannot be read: {error}", "import that name") from None
        resources = {key: found for key, hint in hints.items() if (found := resource_in(hint))}
        signature = inspect.signature(call)
        try:
            given = signature.bind("context", "input", **resources).arguments
        except TypeError:
            raise Mistake(
                f"`{name}` does not take `(context, input)`", "give it those two parameters"
            ) from None
        input_type = next((hints.get(key, Any) for key, value in given.items() if value == "input"), Any)
        try:
            adapter_of(input_type)
        except PydanticUserError:
            problem = f"the input of `{name}` has a type that cannot be read from JSON"
            raise Mistake(problem, "use a pydantic class, a dataclass or a plain type") from None
        try:
            adapter_of(output_type := hints.get("return", Any))
        except PydanticUserError:
            output_type = Any  # Such as a DataFrame, whose records are the result.
        if lost := lost_field(output_type):
            problem = f"the result of `{name}` could not be read back, because {lost}"
            raise Mistake(problem, "have the class read that field as it writes it, or return a dict")
        return cls(call, input_type, output_type, resources)


def functions_for(team: Team, source: Source, report: Report) -> dict[str, Function]:
    """By the `run` of each code step. Call this once the team's files have been run."""
    found = {}
    for at, step in team.code_steps():
        with report.catching((*at, "run")):
            found[step.run] = Function.of(_find(step, source), step.subject)
    return found


def _find(step: RunStep, source: Source) -> Any:
    if isinstance(source, Built) and step.run in source.functions:
        return source.functions[step.run]
    names = vars(module_of((source.path.parent / step.file).resolve()))
    if step.subject not in names:
        others = [name for name, it in names.items() if inspect.iscoroutinefunction(it)]
        raise Mistake(f"`{step.file}` has no `{step.subject}`", suggest(step.subject, others, "define it"))
    return names[step.subject]

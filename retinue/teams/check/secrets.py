"""Checks the `sensitive` paths, and advises where one of those values is sent to a model."""

from dataclasses import replace

from retinue.schemas.base import Location
from retinue.schemas.errors import suggest
from retinue.schemas.team_file.team import Team
from retinue.teams.check.report import Report
from retinue.teams.expressions.secrets import Secret
from retinue.teams.expressions.shapes import ANYTHING, Shape

IN_INPUT = "give the step an `input` without it, and pass it to tools with `bind`"
IN_INSTRUCTIONS = "leave it out of `instructions`, and pass it to tools with `bind`"


def check_sensitive_paths(team: Team, known: dict[str, Shape], report: Report) -> None:
    """A misspelt path would mask nothing. `known` has the input, and the results that may be marked."""
    for index, (root, *fields) in enumerate(team.secret_paths):
        at = ("sensitive", index)
        if (shape := known.get(root)) is None:
            problem = f"`{root}` is neither `input` nor the id of an `agent`, `tool` or `wait_for` step"
            report.error(at, problem, suggest(root, known))
            continue
        if fields and shape.kind == "text":
            report.error(at, f"`{root}` is text, with no fields", f"write just `{root}`")
        for name in fields:
            while shape.kind == "a list":
                shape = shape.any_item()
            if shape.declared_fields and name not in shape.fields:
                report.error(at, f"there is no field `{name}`", suggest(name, shape.fields))
            shape = (shape.declared_fields or {}).get(name, ANYTHING)


def marked(shape: Shape, name: str, team: Team) -> Shape:
    """The shape of the input or of a step's result, with the secrets that `sensitive` marks in it."""
    paths = (path for path in team.secret_paths if path[0] == name)
    return with_secrets(shape, *(Secret(f"`{'.'.join(path)}`", tuple(path[1:])) for path in paths))


def with_secrets(shape: Shape, *secrets: Secret) -> Shape:
    return replace(shape, secrets=shape.secrets.union(secrets))


def advise_on_secrets(
    given: Shape, receiver: str, at: Location, report: Report, remedy: str = IN_INPUT
) -> None:
    for name in sorted({secret.name for secret in given.secrets}):
        problem = f"{name} is sent to the model of {receiver}, since `sensitive` masks only what is recorded"
        report.warn(at, problem, remedy, "secret_in_prompt")

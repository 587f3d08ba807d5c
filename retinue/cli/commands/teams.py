"""`new`, `check`, `graph` and `schema`. None needs a service."""

import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from retinue.cli.options import Json, Model, TeamPath
from retinue.cli.output import line, print_json, print_text, print_tree, protect_stdout, say

if TYPE_CHECKING:
    from retinue.teams.load import LoadedTeam

_EXAMPLES = Path(__file__).parents[2] / "examples"
_GENERATED = ("__pycache__", ".demo", "shop.db", "orders.db", ".pytest_cache")


def new(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new or empty folder to write the team to.")
    ],
    example: Annotated[str, typer.Option(metavar="NAME", help="The example to start from.")] = "support",
) -> None:
    """Create a working team in a folder, from one of the examples."""
    from retinue.schemas.errors import RetinueError, suggest
    from retinue.teams.json_schema import FILE_NAME, team_schema

    examples = sorted(file.parent.name for file in _EXAMPLES.glob("*/team.yaml"))
    if example not in examples:
        raise RetinueError(f"there is no example `{example}`; {suggest(example, examples)}")
    source = _EXAMPLES / example
    parts = {part.name for part in source.iterdir()}.difference(_GENERATED) | {FILE_NAME}
    if taken := [part for part in parts if (folder / part).exists()]:
        raise RetinueError(f"{folder / min(taken)} exists already; choose another folder")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(*_GENERATED), dirs_exist_ok=True)

    # A team's name is its task queue, so two copies of one example must not share it.
    name = re.sub(r"[^\w.-]+", "-", folder.resolve().name).strip(".-")[:50] or example
    for file in (folder / variant.name for variant in source.glob("*.yaml")):
        text = re.sub(rf"(?m)^team: {example}(.*)", rf'team: "{name}\1"', file.read_text(encoding="utf-8"))
        text = text.replace(f"examples/{example}", shlex.quote(str(folder)))
        file.write_text(f"# yaml-language-server: $schema={FILE_NAME}\n{text}", encoding="utf-8")
    (folder / FILE_NAME).write_text(team_schema(), encoding="utf-8")
    file = folder / "team.yaml"
    print_text(f"Wrote the team `{name}` to {file}. Try it:")
    for command in re.findall(r"^#   (.+)", file.read_text(encoding="utf-8"), re.MULTILINE):
        print_text(f"  {command}")


def check(
    teams: Annotated[
        list[str],
        typer.Argument(
            metavar="TEAM...",
            help="The paths of the teams to check. Give several to also find cycles of messages among them.",
        ),
    ],
    model: Model = None,
    json: Json = False,
) -> None:
    """Check teams without running them, and print each fault as `file:line: problem; remedy`."""
    from retinue.teams.load import warnings_on
    from retinue.teams.problems import TeamError

    try:
        loaded = [load(team, model, quietly=True) for team in teams]
    except TeamError as error:
        if json:
            print_json([asdict(problem) for problem in error.problems])
        raise
    if json:
        print_json([asdict(problem) for problem in warnings_on(loaded)])
        return
    for warning in warnings_on(loaded):
        say(str(warning), "yellow")
    for team in loaded:
        print_text(f"The team `{team.name}` has no faults. Its version is {team.definition.version}.")
        for reason in team.definition.why_not_streamed():
            say(reason)


def graph(
    team: TeamPath,
    format: Annotated[
        Literal["text", "mermaid"],
        typer.Option(help="Print a text tree, or a Mermaid diagram, which GitHub can draw."),
    ] = "text",
    model: Model = None,
) -> None:
    """Draw a team's flow."""
    from retinue.teams.graph import mermaid, outline

    definition = load(team, model).definition
    if format == "mermaid":
        print_text(mermaid(definition))
    else:
        print_tree(outline(definition), lambda node: line(node[0]), lambda node: node[1])


def schema() -> None:
    """Print the JSON Schema with which editors complete and check a team file."""
    from retinue.teams.json_schema import team_schema

    print(team_schema(), end="")


def load(path: str, model: str | None, *, quietly: bool = False) -> "LoadedTeam":
    from retinue.settings import Settings
    from retinue.teams.load import load_team

    with protect_stdout():
        team = load_team(path, model=model or Settings.from_environment().model)
    for warning in () if quietly else team.warnings:
        say(str(warning), "yellow")
    return team


def resolve_team(team: str, model: str | None) -> "str | LoadedTeam":
    """Load a team that is given by its path. A name is returned as it is, for the workers that serve it."""
    from retinue.teams.load import is_path

    return load(team, model) if is_path(team) else team


def mention_the_model(team: "LoadedTeam") -> None:
    if team.defaulted:
        say(
            "Using the smallest local model. For a better one: --model openai:gpt-6.1-terra, or RETINUE_MODEL."
        )

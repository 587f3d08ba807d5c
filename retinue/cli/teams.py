"""`new`, `check` and `graph`. None needs a service."""

import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from retinue.cli.options import Json, Model, TeamPath
from retinue.cli.output import line, print_json, print_text, print_tree, say, stdout_kept_clean

if TYPE_CHECKING:
    from retinue.teams.load import LoadedTeam

_EXAMPLES = Path(__file__).parent.parent / "examples"
_LITTER = ("__pycache__", ".demo")


def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    example: Annotated[str, typer.Option(metavar="NAME", help="The example to start from.")] = "support",
) -> None:
    """Write a working team."""
    from retinue.schemas.errors import RetinueError, suggest

    examples = sorted(file.parent.name for file in _EXAMPLES.glob("*/team.yaml"))
    if example not in examples:
        raise RetinueError(f"there is no example `{example}`; {suggest(example, examples)}")
    source = _EXAMPLES / example
    taken = [part.name for part in source.iterdir() if (folder / part.name).exists()]
    if taken := [name for name in taken if name not in _LITTER]:
        raise RetinueError(f"{folder / min(taken)} exists already; choose another folder")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(*_LITTER), dirs_exist_ok=True)

    # A team's name is its task queue, so two copies of one example must not share it.
    name = re.sub(r"[^\w.-]+", "-", folder.resolve().name).strip(".-")[:64] or example
    file = folder / "team.yaml"
    text = file.read_text(encoding="utf-8").replace(f"team: {example}\n", f'team: "{name}"\n', 1)
    file.write_text(text.replace(f"examples/{example}", shlex.quote(str(folder))), encoding="utf-8")
    print_text(f"Wrote the team `{name}` to {file}. Try it:")
    for command in re.findall(r"^#   (.+)", file.read_text(encoding="utf-8"), re.MULTILINE):
        print_text(f"  {command}")


def check(team: TeamPath, model: Model = None, json: Json = False) -> None:
    """Find a team's faults, each as `file:line: problem; remedy`."""
    from retinue.teams.problems import TeamError

    try:
        loaded = load(team, model, quietly=True)
    except TeamError as error:
        if json:
            print_json([asdict(problem) for problem in error.problems])
        raise
    if json:
        print_json([asdict(problem) for problem in loaded.warnings])
        return
    for warning in loaded.warnings:
        say(str(warning), "yellow")
    print_text(f"The team `{loaded.name}` has no faults. Its version is {loaded.definition.version}.")


def graph(
    team: TeamPath,
    format: Annotated[Literal["text", "mermaid"], typer.Option(help="GitHub draws Mermaid.")] = "text",
    model: Model = None,
) -> None:
    """Draw a team's flow."""
    from retinue.teams.graph import mermaid, outline

    definition = load(team, model).definition
    if format == "mermaid":
        print_text(mermaid(definition))
    else:
        print_tree(outline(definition), lambda node: line(node[0]), lambda node: node[1])


def load(path: str, model: str | None, *, quietly: bool = False) -> "LoadedTeam":
    from retinue.settings import Settings
    from retinue.teams.load import load_team

    with stdout_kept_clean():
        team = load_team(path, model=model or Settings.from_environment().model)
    for warning in () if quietly else team.warnings:
        say(str(warning), "yellow")
    return team

"""Turns a team file into a definition, or refuses it with every problem found."""

import inspect
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from retinue.schemas.base import NAME, Location, Mistake
from retinue.schemas.definition import Definition, Model
from retinue.schemas.errors import RetinueError, clip, suggest
from retinue.schemas.steps import AgentStep, Step, ToolStep
from retinue.schemas.team import Llm, LlmOrName, Team
from retinue.schemas.triage import TRIAGE_SCHEMA
from retinue.teams.check import RESERVED_NAMES, Report, check_team
from retinue.teams.document import Document
from retinue.teams.expressions.library import kind_of
from retinue.teams.models import SMALLEST_LOCAL_MODEL, models_for, names_a_model
from retinue.teams.problems import Problem, TeamError
from retinue.teams.tools import Tool, built_in, load_tools

_EXPECTED = {
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "list_type": "a list",
    "string_type": "text",
}


@dataclass(frozen=True)
class LoadedTeam:
    """A definition, with the code and the folder that stay on the worker."""

    definition: Definition
    tools: dict[str, Tool]
    folder: Path
    warnings: list[Problem]
    defaulted: list[str]
    """The agents that the smallest local model serves, because nothing named another."""

    @property
    def name(self) -> str:
        return self.definition.team.name


def load_team(path: str | Path, *, model: str | None = None) -> LoadedTeam:
    """Read and check a team. `model`, written provider:name, serves the agents that name none."""
    document = Document(_team_file(Path(path)))
    team = _parse(document)
    report = Report()
    tools = _load_tool_files(team, document, report)
    team = _with_triage_schema(_with_ids(team, report), report)
    models = _choose_models(team, model, report)
    specs = {name: tool.spec for name, tool in sorted(tools.items())}
    definition = check_team(team, models, specs, report)
    if report.errors:
        raise TeamError(*(document.problem(mistake, at) for at, mistake in report.errors))
    return LoadedTeam(
        definition=definition,
        tools=tools,
        folder=document.path.parent.resolve(),
        warnings=[document.problem(mistake, at, warning=True) for at, mistake in report.warnings],
        defaulted=[agent.name for agent in team.agents if not (model or names_a_model(team, agent))],
    )


def is_path(team: str) -> bool:
    """Whether a user means a team's file or folder, and not its name."""
    return (
        not re.fullmatch(NAME, team) or team.endswith((".yaml", ".yml")) or Path(team, "team.yaml").is_file()
    )


def _team_file(path: Path) -> Path:
    file = path / "team.yaml" if path.is_dir() else path
    if not file.is_file():
        raise RetinueError(f"there is no team file at {file}; `retinue new DIR` writes one")
    return file


def _parse(document: Document) -> Team:
    if not isinstance(document.data, dict):
        mistake = Mistake("this is not a team file", "write a mapping with `team`, `agents` and `flow`")
        raise TeamError(document.problem(mistake))
    try:
        return Team.model_validate(document.data)
    except ValidationError as invalid:
        problems = [document.problem(_reworded(error), error["loc"]) for error in invalid.errors()]
        raise TeamError(*problems) from None


def _reworded(error: ErrorDetails) -> Mistake:
    context = error.get("ctx", {})
    if isinstance(context.get("error"), Mistake):
        return context["error"]  # type: ignore[no-any-return]
    key = next(part for part in reversed(error["loc"]) if isinstance(part, str) and part[:1] != "<")
    given = error["input"]
    if error["type"] == "missing":
        return Mistake(f"`{key}` is missing", "add it")
    if error["type"] == "too_short" or given is None:
        return Mistake(f"`{key}` is empty", "fill it in, or remove it")
    shown = kind_of(given) if isinstance(given, dict | list) else f"`{clip(str(given), 60)}`"
    if error["type"] == "literal_error":
        return Mistake(
            f"`{key}` cannot be {shown}", suggest(str(given), context["expected"].split("'")[1::2])
        )
    expected = _EXPECTED.get(error["type"])
    remedy = f"it should be {expected}" if expected else error["msg"].replace("Input", "it").partition(",")[0]
    if expected == "text" and not isinstance(given, list):
        remedy += ", so put it in quotes"
    return Mistake(f"`{key}` cannot be {shown}", remedy)


def _load_tool_files(team: Team, document: Document, report: Report) -> dict[str, Tool]:
    tools = {tool.spec.name: tool for tool in built_in()}
    folder = document.path.parent
    for index, name in enumerate(team.tool_files):
        if not (folder / name).is_file():
            remedy = suggest(name, sorted(file.name for file in folder.glob("*.py")), "create it")
            raise TeamError(
                document.problem(Mistake(f"there is no file `{name}`", remedy), ("tool_files", index))
            )
        for tool in load_tools(folder / name):
            # One file may import a tool from another, which runs the same code a second time.
            if _origin(tools.setdefault(tool.spec.name, tool)) != _origin(tool):
                report.error(("tool_files", index), f"two tools are named `{tool.spec.name}`", "rename one")
    return tools


def _origin(tool: Tool) -> tuple[Any, ...]:
    code = getattr(inspect.unwrap(tool.function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (tool.function,)


def _with_ids(team: Team, report: Report) -> Team:
    """Name each unnamed step after its agent, its tool or its kind, numbered if that is ambiguous."""
    steps = list(team.steps())
    taken = set(RESERVED_NAMES)
    for at, step in steps:
        if step.id in taken:
            clash = "has a meaning of its own" if step.id in RESERVED_NAMES else "is the id of another step"
            report.error((*at, "id"), f"`{step.id}` {clash}", "choose another id")
        elif step.id and not step.id.isidentifier():
            report.error((*at, "id"), f"`{step.id}` cannot be an id", "use letters, digits and `_`")
        taken |= {step.id} - {""}

    unnamed = [(at, _subject(step)) for at, step in steps if not step.id]
    uses = Counter(_subject(step) for _, step in steps)
    numbers: Counter[str] = Counter()
    data = team.model_dump()
    for at, subject in unnamed:
        numbers[subject] += 1
        unique = uses[subject] == 1 and subject not in taken
        _reach(data, at)["id"] = subject if unique else f"{subject}#{numbers[subject]}"
    return Team.model_validate(data)


def _with_triage_schema(team: Team, report: Report) -> Team:
    agents = list(team.agents)
    for index, agent in enumerate(agents):
        if agent.name == team.triage:
            if agent.output_schema is not None:
                report.error(
                    ("agents", index, "output_schema"), "the engine sets the schema of `triage`", "remove it"
                )
            agents[index] = agent.model_copy(update={"output_schema": TRIAGE_SCHEMA})
    return team.model_copy(update={"agents": agents})


def _subject(step: Step) -> str:
    return (
        step.agent if isinstance(step, AgentStep) else step.tool if isinstance(step, ToolStep) else step.kind
    )


def _reach(data: Any, at: Location) -> Any:
    for key in at:
        data = data[key]
    return data


def _choose_models(team: Team, model: str | None, report: Report) -> dict[str, list[Model]]:
    try:
        default: Llm = TypeAdapter(LlmOrName).validate_python(model or SMALLEST_LOCAL_MODEL)
    except ValidationError as invalid:
        raise RetinueError(str(_reworded(invalid.errors()[0]))) from None
    models = {}
    for index, agent in enumerate(team.agents):
        try:
            models[agent.name] = models_for(team, agent, default)
        except Mistake as mistake:
            if not (names_a_model(team, agent) or team.llm != Llm() or agent.llm != Llm()):
                raise RetinueError(f"cannot use the model `{model}`: {mistake}") from None
            own = agent.llm.model or agent.llm.provider or team.llm == Llm()
            at: Location = ("agents", index, "llm", "provider") if own else ("llm", "provider")
            report.error(at, mistake.problem, mistake.remedy)
    return models

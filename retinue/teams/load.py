"""Turns a team file into a definition, or refuses it with every problem found."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from retinue.schemas.base import NAME, Location, Mistake
from retinue.schemas.conversation import GATE_SCHEMA
from retinue.schemas.errors import RetinueError, clip, suggest
from retinue.schemas.limits import TEAM_LEVELS
from retinue.schemas.team_file.definition import Definition, Embedding, Model
from retinue.schemas.team_file.llm import Llm, LlmOrName
from retinue.schemas.team_file.mcp import McpServer
from retinue.schemas.team_file.team import Team
from retinue.schemas.team_file.triage import TRIAGE_SCHEMA
from retinue.schemas.team_file.verdict import VERDICT_SCHEMA
from retinue.schemas.values.value import as_text, encode
from retinue.teams.check import RESERVED_NAMES, Report, check_team
from retinue.teams.check.memory import check_memory
from retinue.teams.check.models import check_models
from retinue.teams.check.organisation import topic_cycle
from retinue.teams.document import Document, Source
from retinue.teams.expressions.library import kind_of
from retinue.teams.expressions.shapes import Shape
from retinue.teams.filing import with_filing
from retinue.teams.functions import Function, functions_for
from retinue.teams.models import SMALLEST_LOCAL_MODEL, embedding_for, models_for, names_a_model
from retinue.teams.problems import Problem, TeamError
from retinue.teams.python import builder
from retinue.teams.python.built import Built
from retinue.teams.python.classes import has_validators, output_type_of
from retinue.teams.tools.decorator import Tool, names_in_file
from retinue.teams.tools.resources import Resource
from retinue.teams.tools.toolbox import tools_for

_EXPECTED = {
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "list_type": "a list",
    "string_type": "text",
}
_LOOSE_TYPES = {"int_type": int, "float_type": float, "bool_type": bool}
_SUFFIXES = (".yaml", ".yml", ".py")


@dataclass(frozen=True)
class LoadedTeam:
    """A definition, with the code and the folder that stay on the worker."""

    definition: Definition
    tools: dict[str, Tool]
    source: Source
    warnings: list[Problem]
    defaulted: list[str]
    """The agents that use the smallest local model, because nothing named another."""
    result: Shape
    teams: dict[str, "LoadedTeam"]
    functions: dict[str, Function] = field(default_factory=dict)
    """By the `run` of each code step."""
    answer_types: dict[str, Any] = field(default_factory=dict)
    """By agent, the `output_schema` that was given as a pydantic class."""
    output_type: Any = Any

    @property
    def name(self) -> str:
        return self.definition.team.name

    @property
    def file(self) -> Path:
        return self.source.path.resolve()

    @property
    def folder(self) -> Path:
        return self.source.path.parent.resolve()

    @property
    def resources(self) -> list[Resource]:
        users: list[Tool | Function] = [*self.tools.values(), *self.functions.values()]
        return [resource for user in users for resource in user.resources.values()]

    def family(self) -> Iterator["LoadedTeam"]:
        """This team, and every team below it."""
        yield self
        for below in self.teams.values():
            yield from below.family()


def load_team(path: str | Path | builder.Team, *, model: str | None = None) -> LoadedTeam:
    """Read and check a team. `model`, written provider:name, is used by the agents that name none."""
    team = _Loader(model).load(path if isinstance(path, builder.Team) else _team_file(Path(path)), ())
    return replace(team, warnings=warnings_on([team]))


def mcp_servers_of(path: str | Path) -> dict[str, McpServer]:
    """A team's MCP servers, without connecting to them."""
    return _parse(_source_of(_team_file(Path(path)))).mcp


def warnings_on(teams: Sequence[LoadedTeam]) -> list[Problem]:
    """Each team's warnings, and those that appear only when the teams are seen together."""
    family = {member.name: member for team in teams for member in team.family()}
    found = [warning for member in family.values() for warning in member.warnings]
    if cycle := topic_cycle([team.definition for team in teams]):
        definition, at, mistake = cycle
        found.append(family[definition.team.name].source.problem(mistake, at, warning=True))
    return list(dict.fromkeys(found))


def is_path(team: str) -> bool:
    """Whether a user means a team's file or folder, and not its name."""
    in_folder = (
        any(Path(team, f"team{suffix}").is_file() for suffix in _SUFFIXES)
        if re.fullmatch(NAME, team)
        else True
    )
    return in_folder or team.endswith(_SUFFIXES)


class _Loader:
    """Reads each team once, however many others use it."""

    def __init__(self, model: str | None) -> None:
        self._model = model
        self._loaded: dict[Path | builder.Team, LoadedTeam] = {}

    def load(self, origin: Path | builder.Team, above: tuple[Path | builder.Team, ...]) -> LoadedTeam:
        key = origin.resolve() if isinstance(origin, Path) else origin
        if key in above:
            raise Mistake(
                "this team is part of itself, so it would wait for itself", "use `repeat` for a loop"
            )
        if len(above) >= TEAM_LEVELS:
            raise Mistake(
                f"teams are nested more than {TEAM_LEVELS} deep, which is the limit", "flatten them"
            )
        if key not in self._loaded:
            self._loaded[key] = self._read(_source_of(origin), (*above, key))
        return self._loaded[key]

    def _read(self, source: Source, ancestors: tuple[Path | builder.Team, ...]) -> LoadedTeam:
        team = _parse(source)
        report = Report(silenced=team.silence, warnings=list(_loosely_typed(source)))
        team = with_filing(team, report)
        tools = tools_for(team, source, report)
        functions = functions_for(team, source, report)
        below = self._sub_teams(team, source, ancestors)
        team = _with_engine_schemas(_with_ids(team, report), report)
        models = _choose_models(team, self._model, report)
        specs = {name: tool.spec for name, tool in sorted(tools.items())}
        sub_teams = {path: (sub_team.definition, sub_team.result) for path, sub_team in below.items()}
        embedding = Embedding()
        with report.catching(("memory", "embedder")):
            embedding = embedding_for(team)
        check_models(team, models, report)
        check_memory(team, specs, source.path.parent, report)
        definition, result = check_team(team, models, embedding, tools, sub_teams, report)
        if report.errors:
            raise TeamError(*(source.problem(mistake, at) for at, mistake in report.errors))
        defaulted = [agent.name for agent in team.agents if not (self._model or names_a_model(team, agent))]
        answer_types, output_type = (
            (source.answer_types, source.output_type) if isinstance(source, Built) else ({}, None)
        )
        validated = [name for name, annotation in answer_types.items() if has_validators(annotation)]
        types_below = {path: sub_team.output_type for path, sub_team in below.items()}
        return LoadedTeam(
            definition=definition.with_team(definition.team, validated=validated)
            if validated
            else definition,
            tools=tools,
            source=source,
            warnings=[source.problem(mistake, at, warning=True) for at, mistake in report.warnings],
            defaulted=defaulted + [name for sub_team in below.values() for name in sub_team.defaulted],
            result=result,
            teams=below,
            functions=functions,
            answer_types=answer_types,
            output_type=output_type or output_type_of(team, answer_types, functions, tools, types_below),
        )

    def _sub_teams(
        self, team: Team, source: Source, ancestors: tuple[Path | builder.Team, ...]
    ) -> dict[str, LoadedTeam]:
        found: dict[str, LoadedTeam] = {}
        named: dict[str, LoadedTeam | None] = {team.name: None}
        built = source.teams if isinstance(source, Built) else {}
        for at, step in team.steps():
            for key, path in step.teams():
                try:
                    found[path] = self.load(
                        built.get(path) or _team_file(source.path.parent / path), ancestors
                    )
                    for member in found[path].family():
                        if named.setdefault(member.name, member) is not member:
                            raise Mistake(f"two teams are named `{member.name}`", "rename one")
                except Mistake as mistake:
                    raise TeamError(source.problem(mistake, (*at, *key))) from None
        return found


class _NoFile(Mistake, RetinueError):
    pass


def _team_file(path: Path) -> Path:
    files = [path / f"team{suffix}" for suffix in _SUFFIXES] if path.is_dir() else [path]
    if (file := next(filter(Path.is_file, files), None)) is None:
        raise _NoFile(f"there is no team file at {files[0]}", "`retinue new DIR` writes one")
    return file


def _source_of(origin: Path | builder.Team) -> Source:
    if isinstance(origin, builder.Team):
        return Built(origin)
    if origin.suffix != ".py":
        return Document(origin)
    sources = [
        Built(team)
        for team in dict.fromkeys(value for value in names_in_file(origin) if isinstance(value, builder.Team))
    ]
    inner = {name for source in sources for name in source.teams}
    tops = [source for source in sources if source.data["team"] not in inner]
    if len(tops) != 1:
        problem = f"the file builds {len(tops) or 'no'} teams"
        raise TeamError(Problem(str(origin), 1, problem, "build one, as in `team = Team(NAME, flow=...)`"))
    if tops[0].path == origin.resolve():
        tops[0].path = origin
    return tops[0]


def _parse(source: Source) -> Team:
    if not isinstance(source.data, dict):
        mistake = Mistake("this is not a team file", "write a mapping with `team`, `agents` and `flow`")
        raise TeamError(source.problem(mistake))
    try:
        return Team.model_validate(source.data)
    except ValidationError as invalid:
        problems = [source.problem(_to_mistake(error), error["loc"]) for error in invalid.errors()]
        raise TeamError(*problems) from None


def _loosely_typed(source: Source) -> Iterator[tuple[Location, Mistake]]:
    """Values that are read as another type, as `retries: true` is read as 1. Released files may have such."""
    try:
        Team.model_validate(source.data, strict=True)
    except ValidationError as invalid:
        for error in (it for it in invalid.errors() if it["type"] in _LOOSE_TYPES):
            kind, given = _LOOSE_TYPES[error["type"]], error["input"]
            # A value that only fails one branch of a union is not read as that type.
            if error["loc"][-1] != kind.__name__ and not isinstance(given, float):
                read = as_text(TypeAdapter(kind).validate_python(given))
                problem = f"`{error['loc'][-1]}` is {encode(given).decode()}, which is read as {read}"
                yield error["loc"], Mistake(problem, f"write {read}")


def _to_mistake(error: ErrorDetails) -> Mistake:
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

    unnamed = [(at, step.subject) for at, step in steps if not step.id]
    uses = Counter(step.subject for _, step in steps)
    numbers: Counter[str] = Counter()
    data = team.model_dump()
    for at, subject in unnamed:
        numbers[subject] += 1
        unique = uses[subject] == 1 and subject not in taken
        _value_at(data, at)["id"] = subject if unique else f"{subject}#{numbers[subject]}"
    return Team.model_validate(data)


def _with_engine_schemas(team: Team, report: Report) -> Team:
    """Give the triage agent, the gate and the judges their schemas, since the engine reads their answers itself."""
    agents, judges = list(team.agents), {name for _, name in team.judges()}
    for index, agent in enumerate(agents):
        if agent.name in (team.triage, team.conversation.gate):
            post, schema = ("triage", TRIAGE_SCHEMA) if agent.name == team.triage else ("gate", GATE_SCHEMA)
            if team.triage == team.conversation.gate:
                report.error(
                    ("triage",),
                    f"`{agent.name}` is both `triage` and `gate`",
                    "use a different agent for each",
                )
            if agent.output_schema is not None:
                report.error(
                    ("agents", index, "output_schema"), f"the engine sets the schema of `{post}`", "remove it"
                )
            agents[index] = agent.model_copy(update={"output_schema": schema})
        elif agent.name in judges and agent.output_schema is None:
            agents[index] = agent.model_copy(update={"output_schema": VERDICT_SCHEMA})
    return team.model_copy(update={"agents": agents})


def _value_at(data: Any, at: Location) -> Any:
    for key in at:
        data = data[key]
    return data


def _choose_models(team: Team, model: str | None, report: Report) -> dict[str, list[Model]]:
    try:
        default: Llm = TypeAdapter(LlmOrName).validate_python(model or SMALLEST_LOCAL_MODEL)
    except ValidationError as invalid:
        raise RetinueError(str(_to_mistake(invalid.errors()[0]))) from None
    models: dict[str, list[Model]] = {}
    for place, agent in team.roles():
        # A function may need no model, so it does not get the local one, which a worker would have to start.
        if place[0] != "agents" and not (model or names_a_model(team, agent)):
            models[agent.name] = []
            continue
        try:
            models[agent.name] = models_for(team, agent, default)
        except Mistake as mistake:
            if not (names_a_model(team, agent) or team.llm != Llm() or agent.llm != Llm()):
                raise RetinueError(f"cannot use the model `{model}`: {mistake}") from None
            own = agent.llm.model or agent.llm.provider or team.llm == Llm()
            at: Location = (*place, "llm", "provider") if own else ("llm", "provider")
            report.error(at, mistake.problem, mistake.remedy)
    return models

"""Converts a team that was built in Python to the data of a team file."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from types import GenericAlias
from typing import Any

from pydantic import BaseModel

from retinue.schemas.base import Location, Mistake
from retinue.schemas.errors import Failure
from retinue.schemas.limits import NESTING_LEVELS, TEAM_FILE_BYTES, in_units
from retinue.schemas.values.instances import has_model
from retinue.schemas.values.value import encode
from retinue.teams.document import Source
from retinue.teams.problems import TeamError
from retinue.teams.python.builder import Agent, Part, Team, as_list
from retinue.teams.python.short_form import short_form
from retinue.teams.tools.decorator import Tool, tool_in


class Built(Source):
    """A `Team` converted to the data of a team file, with what it held as objects."""

    def __init__(self, team: Team) -> None:
        super().__init__(team.file)
        self.tools: list[Tool] = []
        self.teams: dict[str, Team] = {}
        self.functions: dict[str, Callable[..., Any]] = {}
        self.output_type = team.output_type
        self._agents = [agent for agent in as_list(team.keys["agents"]) if isinstance(agent, Agent)]
        self._lines[()] = team.line
        try:
            self.data = self._to_data({key: value for key, value in team.keys.items() if key != "agents"}, ())
            written = [agent for agent in as_list(team.keys["agents"]) if not isinstance(agent, Agent)]
            # An agent cannot refer to another agent, so the list is complete by now.
            self.data["agents"] = self._to_data(
                [*(self._as_part(agent) for agent in self._agents), *written], ("agents",)
            )
            if len(encode(self.data, NESTING_LEVELS)) > TEAM_FILE_BYTES:
                raise Mistake(f"the team is over {in_units(TEAM_FILE_BYTES)}, which is the limit", "split it")
        except Failure as failure:
            raise TeamError(self.problem(Mistake(failure.message, "give only JSON data"))) from None
        except Mistake as mistake:
            raise TeamError(self.problem(mistake)) from None

    @property
    def answer_types(self) -> dict[str, Any]:
        """By agent, the `output_schema` that was given as a pydantic class."""
        schemas = {agent.keys["name"]: agent.keys.get("output_schema") for agent in self._agents}
        return {name: schema for name, schema in schemas.items() if has_model(schema)}

    def _name_function(self, function: Callable[..., Any]) -> str:
        """The name is part of the definition, so it does not depend on which file builds the team."""
        own = getattr(function, "__name__", "")
        name = f"team.py:{own if own.isidentifier() else 'function'}"
        names = (name if number == 1 else f"{name}#{number}" for number in count(1))
        return next(it for it in names if self.functions.setdefault(it, function) == function)

    @staticmethod
    def _as_part(agent: Agent) -> Part:
        body = Part(agent.keys)
        body.file, body.line = agent.file, agent.line
        return body

    def _to_data(self, part: Any, at: Location) -> Any:
        if len(at) > NESTING_LEVELS:
            raise Mistake(
                f"this is nested more than {NESTING_LEVELS} levels deep, which is the limit", "flatten it", at
            )
        self._lines.setdefault(at, self._lines.get(at[:-1], 1))
        match part:
            case Agent():
                self._agents += [] if part in self._agents else [part]
                return part.keys["name"]
            case Team():
                name = part.keys["team"]
                if self.teams.setdefault(name, part) is not part:
                    raise Mistake(f"two teams are named `{name}`", "rename one", at)
                return name
            case Part():
                if part.file == self.path:
                    self._lines[at] = part.line
                return self._to_data(part.keys, at)
            case dict():
                return {str(key): self._to_data(value, (*at, key)) for key, value in part.items()}
            case list() | tuple():
                return [self._to_data(item, (*at, index)) for index, item in enumerate(part)]
            case GenericAlias() if part.__origin__ is list:
                item = self._to_data(part.__args__[0], at)
                return f"list[{item}]" if isinstance(item, str) else [item]
            case type() if issubclass(part, BaseModel):
                return short_form(part, at)
            case type() if part in (str, int, float, bool):
                return "string" if part is str else part.__name__
            case Path():
                return str(part)
            case _ if callable(part) and at[-1] == "run":
                return self._name_function(part)
            case _ if callable(part):
                if (tool := tool_in(part)) is None:
                    raise Mistake(
                        f"`{getattr(part, '__name__', part)}` is not a tool", "declare it with @tool", at
                    )
                self.tools.append(tool)
                return tool.spec.name
        return part

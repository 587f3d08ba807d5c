"""Builds a team in Python. Each function produces the same data as the matching key of a team file."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from types import GenericAlias
from typing import Any

from pydantic import BaseModel

from retinue.schemas.base import Location, Mistake
from retinue.schemas.errors import Failure
from retinue.schemas.limits import NESTING_LEVELS, TEAM_FILE_BYTES, in_units
from retinue.schemas.value import encode
from retinue.teams.document import Source
from retinue.teams.problems import TeamError
from retinue.teams.short_form import short_form
from retinue.teams.tools.decorator import Tool, tool_in


class Part:
    """A mapping of a team file, with the line of Python that made it."""

    def __init__(self, keys: dict[str, Any]) -> None:
        self.keys = {key.removesuffix("_"): value for key, value in keys.items() if value is not None}
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals is globals():
            frame = frame.f_back
        assert frame is not None
        self.file, self.line = Path(frame.f_code.co_filename), frame.f_lineno


class Agent(Part):
    """An agent. Takes an agent's keys: a schema may be a pydantic model, and a tool may be its function."""

    def __init__(self, name: str, description: str | None = None, **keys: Any) -> None:
        super().__init__({"name": name, "description": description, **keys})


class Team(Part):
    """A team.

    Takes a team's keys, with `finally_` for `finally`. Agents that the flow uses need not be listed.
    """

    def __init__(self, name: str, flow: "Steps", **keys: Any) -> None:
        ending = keys.pop("finally_", None)
        super().__init__(
            {"team": name, "agents": [], **keys, "flow": chain(flow), "finally": ending and chain(ending)}
        )


Step = Part | Callable[..., Any] | dict[str, Any]
"""An `Agent`, a tool's function and a `Team` each stand for the plain step that runs them."""

Steps = Step | Sequence["Steps"]


def chain(*steps: Steps) -> list[Step]:
    """Steps that run in order."""
    found: list[Step] = []
    for step in steps:
        if isinstance(step, list | tuple):
            found += chain(*step)
        elif isinstance(step, Agent):
            found.append(ask(step))
        elif isinstance(step, Team):
            found.append(subteam(step))
        else:
            found.append(call(step) if callable(step) else step)  # type: ignore[arg-type]
    return found


def ask(agent: Agent | str, **keys: Any) -> Part:
    """The step `agent`."""
    return Part({"agent": agent, **keys})


def call(tool: Callable[..., Any] | str, **keys: Any) -> Part:
    """The step `tool`."""
    return Part({"tool": tool, **keys})


def subteam(team: Team | str, **keys: Any) -> Part:
    """The step `team`, or a supervisor's worker."""
    return Part({"team": team, **keys})


def parallel(*branches: Steps, **keys: Any) -> Part:
    """The step `parallel`. A single list argument is taken as the list of branches."""
    listed = branches[0] if len(branches) == 1 and isinstance(branches[0], list | tuple) else branches
    return Part({"parallel": [chain(branch) for branch in listed], **keys})


def switch(*cases: tuple[str, Steps], otherwise: Steps | None = None, **keys: Any) -> Part:
    """The step `switch`. Each case is a condition and its steps."""
    listed: list[Any] = [{"when": when, "then": chain(steps)} for when, steps in cases]
    return Part({"switch": listed + ([{"else": chain(otherwise)}] if otherwise else []), **keys})


def for_each(items: Any, *do: Steps, **keys: Any) -> Part:
    return Part({"for_each": items, "do": chain(*do), **keys})


def repeat(*steps: Steps, until: str, max: int, **keys: Any) -> Part:
    return Part({"repeat": chain(*steps), "until": until, "max": max, **keys})


def approval(question: str, **keys: Any) -> Part:
    return Part({"approval": question, **keys})


def fail(message: str, **keys: Any) -> Part:
    return Part({"fail": message, **keys})


def supervisor(agent: Agent | str, workers: Sequence[Agent | Team | Part | str], **keys: Any) -> Part:
    return Part(
        {
            "supervisor": agent,
            "workers": [
                subteam(worker) if isinstance(worker, Team) else worker for worker in _as_list(workers)
            ],
            **keys,
        }
    )


def handoff(*peers: Agent | str, **keys: Any) -> Part:
    return Part({"handoff": peers, **keys})


def publish(topic: str, **keys: Any) -> Part:
    return Part({"publish": topic, **keys})


def wait_for(signal: str, **keys: Any) -> Part:
    return Part({"wait_for": signal, **keys})


def sleep(duration: str | float | None = None, *, until: str | None = None, **keys: Any) -> Part:
    """The step `sleep`, for a duration or `until` a time."""
    if (duration is None) == (until is None):
        raise TypeError("give `sleep` either a duration or `until`")
    return Part({"sleep": duration if until is None else {"until": until}, **keys})


def grant(tool: Callable[..., Any] | str, **keys: Any) -> Part:
    """An item of an agent's `tools` that has `bind`, `approval`, `undo` or `max`."""
    return Part({"tool": tool, **keys})


def _as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


class Built(Source):
    """A `Team` converted to the data of a team file, with the tools and sub-teams that it held as objects."""

    def __init__(self, team: Team) -> None:
        super().__init__(team.file)
        self.tools: list[Tool] = []
        self.teams: dict[str, Team] = {}
        self._agents = [agent for agent in _as_list(team.keys["agents"]) if isinstance(agent, Agent)]
        self._lines[()] = team.line
        try:
            self.data = self._to_data({key: value for key, value in team.keys.items() if key != "agents"}, ())
            written = [agent for agent in _as_list(team.keys["agents"]) if not isinstance(agent, Agent)]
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
            case _ if callable(part):
                if (tool := tool_in(part)) is None:
                    raise Mistake(
                        f"`{getattr(part, '__name__', part)}` is not a tool", "declare it with @tool", at
                    )
                self.tools.append(tool)
                return tool.spec.name
        return part

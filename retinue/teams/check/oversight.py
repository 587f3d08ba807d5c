"""Checks on how people are kept in control."""

from collections.abc import Iterator, Sequence

from retinue.schemas.base import Location
from retinue.schemas.definition import ToolSpec
from retinue.schemas.errors import suggest
from retinue.schemas.steps import AgentStep, ApprovalStep, Step, ToolStep, walk
from retinue.schemas.team import Team
from retinue.teams.check.report import Report


def check_oversight(team: Team, tools: dict[str, ToolSpec], report: Report) -> None:
    agents = {agent.name: agent for agent in team.agents}
    for at, name in team.asides():
        if name not in agents:
            report.error(at, f"unknown agent `{name}`", suggest(name, agents, "add it to `agents`"))
        elif agents[name].tools:
            report.error(at, f"`{name}` only gives an opinion here, and has tools", "name an agent with none")

    # `finally` is left out: it is for cleaning up, which should not wait for anybody.
    for at, step in _unapproved(team.flow, ("flow",)):
        names = [step.tool] if isinstance(step, ToolStep) else []
        if isinstance(step, AgentStep) and step.agent in agents:
            names = [grant.tool for grant in agents[step.agent].tools if grant.approval is None]
        for spec in (tools[name] for name in names if name in tools):
            if spec.effect == "write" and not spec.approval:
                remedy = "add an `approval` step, or `approval` to the tool or its grant"
                report.warn(at, f"nobody approves the write `{spec.name}`", remedy)


def _unapproved(steps: Sequence[Step], at: Location) -> Iterator[tuple[Location, Step]]:
    """The steps with no approval before them. One with a `when` counts: its author has weighed the risk."""
    for index, step in enumerate(steps):
        yield (*at, index), step
        for key, body in step.bodies():
            yield from _unapproved(body, (*at, index, *key))
        if any(isinstance(inner, ApprovalStep) for _, inner in walk([step])):
            return

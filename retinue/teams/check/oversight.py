"""Checks on how people are kept in control."""

from collections.abc import Iterator, Sequence

from retinue.schemas.base import Location
from retinue.schemas.errors import suggest
from retinue.schemas.hold import HOLD_SECONDS
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.team_file.steps import (
    AgentStep,
    ApprovalStep,
    FailStep,
    Judged,
    RunStep,
    Step,
    SwitchStep,
    ToolStep,
)
from retinue.schemas.team_file.team import Team
from retinue.teams.check.report import Report


def check_oversight(team: Team, tools: dict[str, ToolSpec], report: Report) -> None:
    agents = {agent.name: agent for agent in team.agents}
    for at, name in team.consulted_agents():
        if name not in agents:
            report.error(at, f"unknown agent `{name}`", suggest(name, agents, "add it to `agents`"))
        elif agents[name].tools:
            report.error(at, f"`{name}` only gives an opinion here, and has tools", "name an agent with none")

    # `finally` is left out: it is for cleaning up, which should not wait for anybody.
    callers: list[tuple[Location, Step]] = list(_unapproved(team.flow, ("flow",)))
    if team.fallback is not None:
        callers.append((("fallback",), AgentStep(agent=team.fallback)))
    for at, step in callers:
        # A write that can be undone needs no advice.
        names = [step.tool] if isinstance(step, ToolStep) and not step.undo else []
        granted = [grant for _, name in step.agents() if name in agents for grant in agents[name].tools]
        granted += step.tools if isinstance(step, RunStep) else []
        names += [grant.tool for grant in granted if grant.approval is None and not grant.undo]
        for spec in (tools[name] for name in names if name in tools):
            if spec.effect == "write" and not (spec.approval or spec.undo):
                remedy = "put an `approval` step or a `validator` before it, give the grant `approval`"
                report.warn(at, f"nobody approves the write `{spec.name}`", remedy, "unapproved_write")

    for at, settings in team.hold_settings():
        tiers, timeout = (
            settings.approvers or team.holds.approvers or [],
            settings.timeout or team.holds.timeout,
        )
        if team.deadline and len(tiers) > 1 and (len(tiers) - 1) * (timeout or HOLD_SECONDS) >= team.deadline:
            problem = "the task's `deadline` comes before the last tier of approvers is asked"
            report.warn(at, problem, "shorten the `timeout` of each tier", "unused")


def _unapproved(steps: Sequence[Step], at: Location) -> Iterator[tuple[Location, Step]]:
    """The steps with no approval or validator before them."""
    for index, step in enumerate(steps):
        yield (*at, index), step
        for key, body in step.bodies():
            yield from _unapproved(body, (*at, index, *key))
        if _guards(step):
            return


def _guards(step: Step) -> bool:
    """Whether a step guards the steps after it.

    An approval with a `when` counts, since its author has weighed the risk.
    """
    if isinstance(step, ApprovalStep | FailStep) or (isinstance(step, Judged) and step.validator is not None):
        return not (isinstance(step, FailStep) and step.when)
    guarded = [any(map(_guards, body)) for _, body in step.bodies()]
    return all(guarded) and not step.switch[-1].when if isinstance(step, SwitchStep) else any(guarded)

"""Advice on how a team is organised. None of it stops the team from running."""

import re
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from retinue.schemas.base import Location, Mistake
from retinue.schemas.bus import matches
from retinue.schemas.limits import HOPS
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.team_file.steps import AgentStep, PublishStep, Step, SupervisorStep, ToolStep
from retinue.teams.check.report import Report, advice

_WIDEST_SUPERVISOR = 5
_ALIKE = 0.8
_LONG_CHAIN = 3


def review_organisation(definition: Definition, report: Report) -> None:
    team = definition.team
    for at, step in team.steps():
        if isinstance(step, SupervisorStep) and len(step.workers) > _WIDEST_SUPERVISOR:
            problem = f"`{step.supervisor}` supervises more than {_WIDEST_SUPERVISOR} workers"
            report.warn((*at, "workers"), problem, "group some into a sub-team", "wide_supervisor")
    for at, step, why in _steps_worth_checking(definition):
        checked = isinstance(step, AgentStep) and definition.agents[step.agent].checks
        if not (step.validator or step.review or checked):
            report.warn(at, f"nothing checks {why}", "give the step a `validator`", "no_validator")
    for index, agent in enumerate(team.agents):
        if other := next((other for other in team.agents[:index] if _overlap(agent, other)), None):
            problem = f"the roles of `{agent.name}` and `{other.name}` overlap"
            report.warn(("agents", index), problem, "say how they differ, or make them one", "overlap")
    if _one_agent_would_do(definition):
        remedy = "each further agent adds cost and a place to fail, so try a single agent"
        report.warn(("flow",), "the flow is so small that one agent would do", remedy, "small_flow")


def topic_cycle(definitions: Sequence[Definition]) -> tuple[Definition, Location, Mistake] | None:
    """A cycle of teams that could start one another for ever, if their filters allow it."""
    by_name = {member.team.name: member for definition in definitions for member in definition.family()}
    listeners = {name: member for name, member in by_name.items() if "cycle" not in member.team.silence}
    causes = {
        name: [
            other
            for other, publisher in by_name.items()
            if any(
                matches(subscription.topic, topic)
                for subscription in listener.team.subscribe
                for topic in _topics(publisher)
            )
        ]
        for name, listener in listeners.items()
    }
    try:
        TopologicalSorter(causes).prepare()
    except CycleError as error:
        cycle = error.args[1]
        problem = f"messages can go round in a cycle, until the limit of {HOPS} hops: {' → '.join(cycle)}"
        return (
            by_name[cycle[0]],
            ("subscribe",),
            advice(problem, "make sure that a `when` ends the cycle", "cycle"),
        )
    return None


def _topics(definition: Definition) -> Iterator[str]:
    steps = (step for member in definition.family() for _, step in member.team.steps())
    return (step.publish for step in steps if isinstance(step, PublishStep))


def _steps_worth_checking(
    definition: Definition,
) -> Iterator[tuple[Location, AgentStep | SupervisorStep, str]]:
    team = definition.team
    for at, step in team.steps():
        if isinstance(step, SupervisorStep):
            yield at, step, f"the subtasks that `{step.supervisor}` merges"
    lists = [
        (("flow",), team.flow),
        *(((*at, *key), body) for at, step in team.steps() for key, body in step.bodies()),
    ]
    for at, steps in lists:
        for index, (step, following) in enumerate(pairwise(steps)):
            if isinstance(step, AgentStep) and (act := _effect_of(following, definition)):
                yield (*at, index), step, f"the answer of `{step.agent}` before {act}"
    last = team.flow[-1]
    if isinstance(last, AgentStep) and sum(isinstance(step, AgentStep) for step in team.flow) >= _LONG_CHAIN:
        yield (
            ("flow", len(team.flow) - 1),
            last,
            f"the answer of `{last.agent}`, in which a chain of agents ends",
        )


def _effect_of(step: Step, definition: Definition) -> str | None:
    if isinstance(step, PublishStep):
        return f"it is published on `{step.publish}`"
    spec = definition.tools[step.tool] if isinstance(step, ToolStep) else None
    return f"`{spec.name}` acts on it" if spec and spec.acts and not spec.approval else None


def _overlap(one: Agent, other: Agent) -> bool:
    if one.role and one.role.casefold() == other.role.casefold():
        return True
    # Chinese has no spaces, so each of its characters counts as a word.
    words, others = (
        set(re.findall(r"[\u3400-\u9fff]|\w+", agent.description.casefold())) for agent in (one, other)
    )
    return len(words) > 2 and len(words & others) >= _ALIKE * len(words | others)


def _one_agent_would_do(definition: Definition) -> bool:
    match definition.team.flow:
        case [SupervisorStep(workers=[str()], validator=None)]:
            return True
        case [AgentStep(when=None, validator=None) as first, AgentStep(when=None, validator=None) as second]:
            one, other = first.agent, second.agent
            same_tools = definition.agents[one].tools == definition.agents[other].tools
            return one != other and same_tools and definition.models[one] == definition.models[other]
    return False

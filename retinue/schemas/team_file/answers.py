"""Finds the steps whose result is a team's answer, and says whether that answer can be streamed."""

import re
from collections.abc import Iterator, Sequence

from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.steps import (
    AgentStep,
    ApprovalStep,
    FailStep,
    HandoffStep,
    RepeatStep,
    Step,
    SupervisorStep,
    SwitchStep,
    TeamStep,
)
from retinue.schemas.team_file.team import Team

_ONE_NAME = re.compile(r"\{\{\s*([^\W\d][\w]*)\s*}}")


def answering_steps(team: Team) -> dict[str, tuple[Step, str]]:
    """By id, the steps whose result may be the team's. Each has the reason why it is not streamed, or ""."""
    named = _ONE_NAME.fullmatch(team.output) if isinstance(team.output, str) else None
    if team.output is None or (named and named[1] == "previous"):
        found = _last_of(team.flow, "")
    elif named and (places := [place for place, step in enumerate(team.flow) if step.id == named[1]]):
        later = team.flow[places[-1] + 1 :]
        found = _last_of([team.flow[places[-1]]], f"the step `{later[0].id}` may yet fail" if later else "")
    else:
        found = _last_of(team.flow, "the team's `output` is a template")
    return {step.id: (step, reason or _guard_of(team, step)) for step, reason in found}


def _last_of(steps: Sequence[Step], reason: str) -> Iterator[tuple[Step, str]]:
    for step in reversed(steps):
        if isinstance(step, ApprovalStep | FailStep):
            reason = reason or f"the step `{step.id}` may refuse it"
            continue
        if isinstance(step, SwitchStep):
            for case in step.switch:
                yield from _last_of(case.steps, reason)
        elif isinstance(step, RepeatStep):
            yield from _last_of(step.repeat, reason or f"the `until` of `{step.id}` may refuse it")
        elif isinstance(step, AgentStep | HandoffStep | SupervisorStep | TeamStep):
            yield step, reason
        elif step.when is None:
            yield step, f"it is the result of a `{step.kind}` step"
        if step.when is None and not (isinstance(step, SwitchStep) and step.switch[-1].when is not None):
            return
        reason = reason or f"the step `{step.id}` may replace it"


def _guard_of(team: Team, step: Step) -> str:
    if isinstance(step, SupervisorStep):
        return "a supervisor may plan again in place of answering"
    if isinstance(step, HandoffStep):
        return "what a peer writes may be meant for the next peer"
    if isinstance(step, AgentStep) and step.validator:
        return f"its validator `{step.validator}` may refuse it"
    names = {name for _, name in step.agents()}
    return next(filter(None, (_guard_of_agent(agent) for agent in team.agents if agent.name in names)), "")


def _guard_of_agent(agent: Agent) -> str:
    guards = {
        "output_schema": agent.output_schema not in (None, "string"),
        "checks": agent.checks,
        "forbid": agent.forbid,
        "rules": any(rule.check or rule.forbid for rule in agent.rules),
        "breaker.freeze_when": agent.breaker.freeze_when,
        "states": agent.states,
        "evidence": agent.evidence,
        "accepts_from": agent.accepts_from,
    }
    key = next((key for key, is_set in guards.items() if is_set), None)
    return f"`{agent.name}` has `{key}`, which may refuse it" if key else ""

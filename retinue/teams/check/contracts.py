"""Checks on rules, states, and who may instruct whom."""

from retinue.schemas.base import Location
from retinue.schemas.errors import suggest
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.contract import ENGINE_FIELDS, USER, fields_of
from retinue.schemas.team_file.steps import AgentStep, HandoffStep, SupervisorStep
from retinue.schemas.team_file.team import Team
from retinue.teams import patterns
from retinue.teams.check.report import Report


def check_contracts(team: Team, report: Report) -> None:
    agents = {agent.name: agent for agent in team.agents}
    for index, agent in enumerate(team.agents):
        for position, rule in enumerate(agent.rules):
            with report.catching(("agents", index, "rules", position, "forbid")):
                patterns.compiled(rule.forbid or "")
        _check_states(agent, ("agents", index), report)
        if agent.name == USER and any(other.accepts_from for other in team.agents):
            report.error(
                ("agents", index, "name"),
                f"the name `{USER}` is reserved for senders outside the team",
                "rename it",
            )

    consulted = [
        *team.judges(),
        *team.consulted_agents(),
        *([(("fallback",), team.fallback)] if team.fallback else []),
    ]
    for at, name in (entry for entry in consulted if entry[1] in agents):
        if agents[name].states or agents[name].evidence or agents[name].accepts_from:
            report.error(
                at,
                f"`{name}` has `states`, `evidence` or `accepts_from`, which an agent here cannot have",
                "name an agent that has none of them",
            )

    def may_instruct(at: Location, sender: str, name: str) -> None:
        # The sender for a subscriber or a sub-team is known only at run time.
        is_open = sender == USER and set(agents[name].accepts_from) - set(agents) if name in agents else True
        if not (is_open or agents[name].takes_from(sender)):
            remedy = (
                f"add `from: {agents[name].accepts_from[0]}` to the step, or `{sender}` to its `accepts_from`"
            )
            report.error(at, f"`{name}` takes no instruction from `{sender}`", remedy)

    earlier: list[str] = []
    for at, step in team.steps():
        if isinstance(step, AgentStep) and (agent_of_step := agents.get(step.agent)):
            if step.sender and step.sender not in earlier:
                remedy = suggest(step.sender, earlier, "give it a step before this one")
                report.error((*at, "from"), f"`{step.sender}` has not worked before this step", remedy)
            may_instruct(at, step.sender or USER, step.agent)
            _check_step(step, agent_of_step, at, report)
        elif isinstance(step, SupervisorStep):
            may_instruct(at, USER, step.supervisor)
            for worker in (name for name in step.workers if isinstance(name, str)):
                may_instruct(at, step.supervisor, worker)
            if step.supervisor in agents and (
                agents[step.supervisor].states or agents[step.supervisor].evidence
            ):
                report.error(
                    at, "a supervisor cannot have `states` or `evidence`", "give them to its workers"
                )
        elif isinstance(step, HandoffStep):
            may_instruct(at, USER, step.handoff[0])
        earlier += [name for _, name in step.agents()]


def _check_step(step: AgentStep, agent: Agent, at: Location, report: Report) -> None:
    actions = [name for _, name, _ in agent.actions()]
    if step.action is not None and (not actions or ("{" not in step.action and step.action not in actions)):
        report.error(
            (*at, "action"), f"`{agent.name}` has no action `{step.action}`", suggest(step.action, actions)
        )
    if step.review is not None and actions:
        report.error((*at, "review"), "a repair cannot undo a change of state", "use a `validator`")


def _check_states(agent: Agent, at: Location, report: Report) -> None:
    specs = [((*at, "output_schema"), agent.output_schema)]
    reached = list(agent.states)[:1]
    for state in reached:
        onward = [target for action in agent.states[state].actions.values() for target in action.to]
        reached += [
            target for target in dict.fromkeys(onward) if target in agent.states and target not in reached
        ]
    for state in (state for state in agent.states if state not in reached):
        report.error((*at, "states", state), f"no action leads to `{state}`", "add it to an action's `to`")
    for state, name, action in agent.actions():
        here = (*at, "states", state, "actions", name)
        specs.append(((*here, "output_schema"), action.output_schema))
        for target in (target for target in action.to if target not in agent.states):
            report.error((*here, "to"), f"there is no state `{target}`", suggest(target, agent.states))
        others = {
            trigger
            for key, other in agent.states[state].actions.items()
            if key != name
            for trigger in other.triggers
        }
        if shared := sorted(others.intersection(action.triggers)):
            report.error(
                (*here, "triggers"), f"two actions have the trigger `{shared[0]}`", "keep it for one"
            )
    engine_fields = [*ENGINE_FIELDS[:2] * bool(agent.states), *ENGINE_FIELDS[2:] * bool(agent.evidence)]
    for here, spec in specs:
        if agent.states and spec is not None and fields_of(spec) is None:
            report.error(
                here, "an action's answer is a mapping of fields", "write it like `{report: string}`"
            )
        elif taken := [field for field in engine_fields if {field, f"{field}?"} & set(fields_of(spec) or ())]:
            report.error(here, f"the engine adds the field `{taken[0]}`", "remove it")

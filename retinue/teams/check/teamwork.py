"""Checks on who supervises, judges and stands in for whom."""

from retinue.schemas.base import Location
from retinue.schemas.errors import suggest
from retinue.schemas.team_file.definition import Definition, ToolSpec
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.steps import HandoffStep, Judged, SupervisorStep
from retinue.schemas.team_file.team import Team
from retinue.teams.check.report import Report


def check_teamwork(
    team: Team,
    tools: dict[str, ToolSpec],
    teams: dict[str, Definition],
    outputs: dict[str, JsonSchema | None],
    report: Report,
) -> None:
    agents = {agent.name: agent for agent in team.agents}
    for at, name in [*team.workers(), *team.judges()]:
        if name not in agents:
            report.error(at, f"unknown agent `{name}`", suggest(name, agents, "add it to `agents`"))

    def only_reads(at: Location, name: str, post: str) -> None:
        for grant in agents[name].tools if name in agents else ():
            if grant.tool in tools and tools[grant.tool].acts:
                report.error(
                    at, f"`{name}` only {post} here, and is granted `{grant.tool}`", "grant it only reads"
                )

    for at, name in team.judges():
        only_reads(at, name, "judges")
        if name in agents and not _is_a_verdict(outputs[name] or {}):
            remedy = "remove its `output_schema`, or give it `passed: bool` and `reason: string`"
            report.error(at, f"`{name}` does not answer with a verdict", remedy)

    for at, step in team.steps():
        names = [(key, name) for key, name in step.agents()]
        names += [(key, teams[path].team.name) for key, path in step.teams() if path in teams]
        if isinstance(step, Judged):
            names += [
                (key, name) for key, name in step.judges() if name != step.validator or key == ("validator",)
            ]
        for index, (key, name) in enumerate(names):
            if name in (other for _, other in names[:index]):
                report.error(
                    (*at, *key), f"`{name}` has two parts in this step", "use a different agent for each part"
                )
        if isinstance(step, SupervisorStep):
            only_reads((*at, "supervisor"), step.supervisor, "plans and merges")
        for key, name in step.agents() if isinstance(step, HandoffStep) else ():
            if "handoff" in (outputs.get(name) or {}).get("properties", ()):
                problem = f"the answer of `{name}` has a field `handoff`, which the engine reads as a handoff"
                report.error((*at, *key), problem, "remove the field: a peer can hand off without it")


def _is_a_verdict(schema: JsonSchema) -> bool:
    types = {
        name: schema.get("properties", {}).get(name, {}).get("type") for name in schema.get("required", ())
    }
    return (types.get("passed"), types.get("reason")) == ("boolean", "string")

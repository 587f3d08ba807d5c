"""Finds what is wrong with a team before it spends a token."""

from retinue.schemas.definition import Definition, Model, ToolSpec
from retinue.schemas.team import Team
from retinue.teams.check.agents import check_agents, check_budgets
from retinue.teams.check.flow import RESERVED_NAMES, FlowCheck
from retinue.teams.check.oversight import check_oversight
from retinue.teams.check.report import Report
from retinue.teams.check.schemas import checked_schema, optional_fields

__all__ = ["RESERVED_NAMES", "Report", "check_team"]


def check_team(
    team: Team, models: dict[str, list[Model]], tools: dict[str, ToolSpec], report: Report
) -> Definition:
    """Report the team's faults, and return the definition that holds if there are none."""
    input_schema = checked_schema(team.input_schema, ("input_schema",), report, may_compute=False)
    output_schemas = {
        agent.name: checked_schema(agent.output_schema, ("agents", index, "output_schema"), report)
        for index, agent in enumerate(team.agents)
    }
    check_agents(team, tools, report)
    check_budgets(team, models, report)
    check_oversight(team, tools, report)
    flow = FlowCheck(team, tools, output_schemas, report)
    flow.check(input_schema)

    schemas = [input_schema, *output_schemas.values(), *(spec.returns for spec in tools.values())]
    return Definition(
        team=team,
        models=models,
        tools=tools,
        kept=sorted(flow.read),
        optional_fields=optional_fields(schemas),
    )

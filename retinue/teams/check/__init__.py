"""Finds what is wrong with a team before it spends a token."""

from retinue.schemas.limits import DEFINITION_BYTES, in_units
from retinue.schemas.team_file.definition import Definition, Embedding, Model
from retinue.schemas.team_file.steps import ToolStep
from retinue.schemas.team_file.team import Team
from retinue.teams.check.agents import check_agents, check_budgets
from retinue.teams.check.contracts import check_contracts
from retinue.teams.check.flow import RESERVED_NAMES, FlowCheck
from retinue.teams.check.organisation import review_organisation
from retinue.teams.check.oversight import check_oversight
from retinue.teams.check.report import Report
from retinue.teams.check.schemas import checked_schema, optional_fields
from retinue.teams.check.teamwork import check_teamwork
from retinue.teams.check.undo import check_undos
from retinue.teams.check.waits import check_waits
from retinue.teams.expressions.shapes import Shape
from retinue.teams.tools.decorator import Tool

__all__ = ["RESERVED_NAMES", "Report", "ToolStep", "check_team"]


def check_team(
    team: Team,
    models: dict[str, list[Model]],
    embedding: Embedding,
    toolbox: dict[str, Tool],
    sub_teams: dict[str, tuple[Definition, Shape]],
    report: Report,
) -> tuple[Definition, Shape]:
    """Report the team's faults. The definition and the shape of its result are valid only if there are none."""
    tools = {name: tool.spec for name, tool in sorted(toolbox.items())}
    teams = {path: definition for path, (definition, _) in sub_teams.items()}
    input_schema = checked_schema(team.input_schema, ("input_schema",), report, may_compute=False)
    output_schemas = {
        agent.name: checked_schema(agent.answer_spec(), ("agents", index, "output_schema"), report)
        for index, agent in enumerate(team.agents)
    }
    check_agents(team, tools, report)
    check_undos(team, toolbox, report)
    check_waits(team, tools, report)
    check_contracts(team, report)
    check_budgets(team, models, teams, report)
    check_oversight(team, tools, report)
    check_teamwork(team, tools, teams, output_schemas, report)
    flow = FlowCheck(team, toolbox, output_schemas, sub_teams, report)
    result = flow.check(input_schema)

    # A server may offer hundreds of tools, and change those that the team does not use.
    used = {*team.tools_used(), *(spec.undo for spec in tools.values())}
    tools = {
        name: spec
        for name, spec in tools.items()
        if name in used or spec.sensitive or name.partition(".")[0] not in team.mcp
    }
    schemas = [input_schema, *output_schemas.values(), *(spec.returns for spec in tools.values())]
    definition = Definition(
        # The sources of the tools matter only to the worker.
        team=team.model_copy(update={"tool_files": [], "mcp": {}}),
        models=models,
        tools=tools,
        kept=sorted(flow.read),
        optional_fields=sorted(
            {
                *optional_fields(schemas),
                *(name for sub_team in teams.values() for name in sub_team.optional_fields),
            }
        ),
        teams=teams,
        embedding=embedding,
    )
    if len(definition.model_dump_json().encode()) > DEFINITION_BYTES:
        problem = (
            f"with its tools and sub-teams, the team is over {in_units(DEFINITION_BYTES)}, which is the limit"
        )
        report.error((), problem, "split it into teams that use `publish`")
    if not report.errors:
        review_organisation(definition, report)
    return definition, result

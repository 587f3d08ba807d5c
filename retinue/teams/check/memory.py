"""Checks on who may reach which layer of memory."""

from pathlib import Path

from retinue.schemas.errors import suggest
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.team_file.steps import ToolStep
from retinue.schemas.team_file.team import Team
from retinue.teams.check.report import Report


def check_memory(team: Team, tools: dict[str, ToolSpec], folder: Path, report: Report) -> None:
    curator, names = team.memory.curator, [role.name for _, role in team.roles()]
    if curator is not None and curator not in names:
        remedy = suggest(curator, names, "add it to `agents`")
        report.error(("memory", "curator"), f"unknown agent `{curator}`", remedy)
    for index, path in enumerate(team.memory.imports):
        if not (folder / path).exists():
            report.error(("memory", "import", index), f"there is no file or folder `{path}`", "create it")

    def changes_knowledge(name: str) -> bool:
        return name in tools and tools[name].layer == "knowledge" and tools[name].effect != "read"

    for at, agent in team.roles():
        for position, grant in enumerate(agent.tools):
            if changes_knowledge(grant.tool) and agent.name != curator:
                named = "grant it `case.write`" if curator else f"write `memory: {{curator: {agent.name}}}`"
                problem = f"only the curator changes knowledge, and `{agent.name}` is not the curator"
                report.error((*at, "tools", position), problem, named)
    for at, step in team.steps():
        if isinstance(step, ToolStep) and changes_knowledge(step.tool):
            report.error((*at, "tool"), "only the curator changes knowledge", "give it a step, and the grant")
        elif (
            isinstance(step, ToolStep)
            and step.tool in tools
            and tools[step.tool].layer in ("working", "private")
        ):
            problem = f"{tools[step.tool].layer} memory is an agent's own, and this step has no agent"
            report.error((*at, "tool"), problem, "grant the tool to an agent, or use `case`")

"""Checks on agents, grants and budgets that do not depend on where in the flow an agent works."""

from decimal import Decimal

from retinue.schemas.base import Location
from retinue.schemas.errors import suggest
from retinue.schemas.limits import DEFAULT_TASK_TOKENS
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.definition import Definition, Model, ToolSpec
from retinue.schemas.team_file.team import Team
from retinue.teams import patterns
from retinue.teams.check.report import Report
from retinue.teams.tools.memory_tools import MEMORY_TOOLS
from retinue.teams.tools.wait_tools import wait_tools


def suggest_tool(name: str, tools: dict[str, ToolSpec]) -> str:
    of_layer = [tool for tool in MEMORY_TOOLS if tool.partition(".")[0] == name.partition(".")[0].lower()]
    return suggest(
        name,
        [*tools, *of_layer, *(wait_tools() if name.startswith("task.") else ())],
        "declare it with @tool in one of the `tool_files`",
    )


def check_agents(team: Team, tools: dict[str, ToolSpec], report: Report) -> None:
    working = {name for _, name in [*team.workers(), *team.judges(), *team.consulted_agents()]}
    names: set[str] = set()
    for index, agent in enumerate(team.agents):
        at: Location = ("agents", index)
        if agent.name in names:
            report.error((*at, "name"), f"two agents are named `{agent.name}`", "rename one")
        names.add(agent.name)
        if agent.name not in working:
            report.warn(
                at, f"no step uses the agent `{agent.name}`", "add a step for it, remove it", "unused"
            )
        if agent.name not in working or agent.max_turns == 1:
            why = "its `max_turns` leaves no turn for a call" if agent.name in working else "it never works"
            for position, grant in enumerate(agent.tools):
                report.warn(
                    (*at, "tools", position),
                    f"`{agent.name}` cannot use `{grant.tool}`, as {why}",
                    "remove the grant",
                    "unused",
                )
        for position, pattern in enumerate(agent.forbid):
            with report.catching((*at, "forbid", position)):
                patterns.compiled(pattern)
        _check_grants(agent, tools, at, report)
    for at, step in team.code_steps():
        if step.id in names:
            report.error(at, f"`{step.id}` is the name of an agent too", "give this step another `id`")
        _check_grants(step.role, tools, at, report)


def _check_grants(agent: Agent, tools: dict[str, ToolSpec], agent_at: Location, report: Report) -> None:
    by_wire_name: dict[str, str] = {}
    for index, grant in enumerate(agent.tools):
        at = (*agent_at, "tools", index)
        if (spec := tools.get(grant.tool)) is None:
            report.error(at, f"unknown tool `{grant.tool}`", suggest_tool(grant.tool, tools))
            continue
        if (other := by_wire_name.get(spec.wire_name)) == spec.name:
            report.error(at, f"`{spec.name}` is granted twice", "keep one grant")
        elif other:
            report.error(at, f"a model cannot tell `{spec.name}` from `{other}`", "rename one")
        by_wire_name[spec.wire_name] = spec.name
        for name in grant.bind:
            if name not in spec.parameter_names:
                remedy = suggest(name, spec.parameter_names)
                report.error((*at, "bind", name), f"`{spec.name}` has no parameter `{name}`", remedy)


def check_budgets(
    team: Team, models: dict[str, list[Model]], teams: dict[str, Definition], report: Report
) -> None:
    task_budget = Budget(tokens=team.budget.tokens or DEFAULT_TASK_TOKENS, usd=team.budget.usd)
    below = [
        choices for top in teams.values() for member in top.family() for choices in member.models.values()
    ]
    for model in (model for choices in [*models.values(), *below] for model in choices):
        _check_budget(task_budget, model, ("budget",), report)
        for period, budget in team.budget.periods.items():
            _check_budget(budget, model, ("budget", period), report)
    for at, role in team.roles():
        for model in models.get(role.name, ()):
            _check_budget(role.budget, model, (*at, "budget"), report)


def _check_budget(budget: Budget, model: Model, at: Location, report: Report) -> None:
    too_small = f"this budget is too small for one call to `{model}`, which reserves"
    remedy = "raise it, or lower `llm.max_tokens`"
    cap = model.reply_cap(budget, model.window)
    if budget.tokens is not None and budget.tokens <= cap:
        report.error((*at, "tokens"), f"{too_small} {cap:,} tokens for the reply", remedy)
    if budget.usd is not None and not model.prices:
        report.error(
            (*at, "usd"),
            f"a budget in USD cannot hold, because `{model}` has no known price",
            "add `price: {input: …, output: …}` to its `llm`, or budget in tokens",
        )
    elif budget.usd is not None and budget.usd < (reply := cap * model.prices[0].output / 1e6):
        report.error((*at, "usd"), f"{too_small} ${Decimal(f'{reply:g}'):f} for the reply", remedy)

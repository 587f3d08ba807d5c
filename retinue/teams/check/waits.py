"""Checks on the steps and the grants that wait."""

from retinue.schemas.signal import ENGINE_SIGNALS
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.team_file.steps import SleepStep, ToolStep, WaitStep
from retinue.schemas.team_file.team import Team
from retinue.teams.check.report import Report
from retinue.teams.check.schemas import checked_schema


def check_waits(team: Team, tools: dict[str, ToolSpec], report: Report) -> None:
    waiting_tools = {name for name, spec in tools.items() if spec.waits}
    for at, agent in team.roles():
        for position, grant in enumerate(agent.tools):
            place = (*at, "tools", position)
            if grant.tool in waiting_tools and grant.max is None:
                remedy = f"write `{{tool: {grant.tool}, max: 1h}}`"
                report.error(
                    place, f"the grant of `{grant.tool}` does not say how long a wait may be", remedy
                )
            elif grant.tool not in waiting_tools and grant.max is not None:
                report.error((*place, "max"), f"`{grant.tool}` does not wait", "remove `max`")
    for at, step in team.steps():
        seconds = None
        if isinstance(step, ToolStep) and step.tool in waiting_tools:
            report.error(at, f"`{step.tool}` is for agents", "use the step `sleep` or `wait_for`")
        elif isinstance(step, SleepStep) and isinstance(step.sleep, float):
            seconds = step.sleep
        elif isinstance(step, WaitStep):
            seconds = step.timeout
            checked_schema(step.data_schema, (*at, "schema"), report, may_compute=False)
            if step.wait_for in ENGINE_SIGNALS:
                report.error((*at, "wait_for"), f"the engine has a signal `{step.wait_for}`", "rename yours")
            if step.on_timeout == "continue" and step.timeout is None:
                report.error((*at, "on_timeout"), "this step has no `timeout`", "add one")
        if seconds and team.deadline and seconds >= team.deadline and at[0] == "flow":
            problem = "the task's `deadline` comes before the end of this wait"
            report.warn(at, problem, "shorten the wait", "unused")

"""Expands `memory.file_cases` into two last steps of `finally`, in which the curator summarises the case."""

from pydantic import TypeAdapter

from retinue.schemas.base import Mistake
from retinue.schemas.team_file.steps import Steps
from retinue.schemas.team_file.team import Team
from retinue.teams.check import Report

_DUTY = (
    "This case is closed. File what a later case could use: what happened, why, and what helped. "
    "Leave out what is only a guess."
)


def with_filing(team: Team, report: Report) -> Team:
    if (condition := team.memory.file_cases) is None:
        return team
    curator = next((agent for agent in team.agents if agent.name == team.memory.curator), None)
    if curator is None or all(grant.tool != "knowledge.write" for grant in curator.tools):
        mistake = Mistake("nobody can file cases", "name a `curator` that is granted `knowledge.write`")
        report.errors.append((("memory", "file_cases"), mistake))
        return team
    brief = {
        "duty": _DUTY,
        "key": "cases/{{ outcome.trace_id }}",
        "task": "{{ input }}",
        "status": "{{ outcome.status }}",
        "result": "{{ outcome.error or outcome.data }}",
        "notes": "{{ case_notes | map(attribute='text') | reverse }}",
    }
    steps = [
        {"id": "case_notes", "tool": "case.search", "input": {"query": "", "limit": 50}},
        {"id": "case_filed", "agent": curator.name, "input": brief, "requires": ["knowledge.write"]},
    ]
    filing = TypeAdapter(Steps).validate_python(
        {"id": "filing", "switch": [{"when": condition, "then": steps}]}
    )
    return team.model_copy(update={"finally_": [*(team.finally_ or ()), *filing]})

"""Has one agent judge another's work. A judge sees the input and the output, and remembers nothing."""

from retinue.schemas.errors import clip
from retinue.schemas.ledger.facts import VerdictGiven
from retinue.schemas.payloads.computations import Join
from retinue.schemas.team_file.verdict import VERDICT_DUTY
from retinue.schemas.values.value import Value
from retinue.workflows.state.assignments import Assignment, assign
from retinue.workflows.state.frames import Track
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import join_values


async def ask_judge(
    scope: Scope,
    judge: str,
    work: dict[str, Value],
    track: Track,
    *,
    attempt: int | None = None,
    risk: str | None = None,
) -> str | None:
    """Have `judge` assess the work of `scope.agent`. Returns its objection, or None if the work passes.

    A review has a `risk`. Without one, the judge is the step's validator.
    """
    brief = track.previous if track.frame else await join_values(scope, Join(fields=work))
    step_id = f"({judge})" if attempt is None else f"({judge} #{attempt})"
    assignment = Assignment(
        id=step_id, agent=judge, duty=VERDICT_DUTY, is_consultation=True, is_internal=True
    )
    verdict = await assign(scope, assignment, brief, track)
    reason = clip(verdict["reason"], 4000)
    facts = VerdictGiven(
        kind="validator" if risk is None else "review", judge=judge, passed=verdict["passed"]
    )
    if attempt is not None:
        facts["attempt"] = attempt
    if risk is not None:
        facts["risk"] = risk
    scope.record("verdict", facts, verdict | {"reason": reason})
    return None if verdict["passed"] else reason or "it gave no reason"

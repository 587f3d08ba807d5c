"""Handles an agent whose attempts have run out: another try, a question, a fallback model, or a hold."""

from retinue.schemas.errors import Failure, clip
from retinue.schemas.hold import Answer
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.triage import TRIAGE_DUTY, Remedy
from retinue.schemas.value import Value, as_text
from retinue.workflows.context.turn_context import Context
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import describe_input
from retinue.workflows.state.assignments import ask_aside
from retinue.workflows.state.frames import PendingFailure, Turn
from retinue.workflows.state.scope import Scope


async def recover(
    scope: Scope, turn: Turn, context: Context, args: Value, schema: JsonSchema | None
) -> Value | None:
    """The step's result if a person gives one, or None if the agent is to try again."""
    setback = turn.setback
    assert setback is not None
    if scope.hold is None:
        await _triage(scope, turn, setback, args)
        _apply_remedy(scope, turn, setback, args, schema)
    if (waiting := scope.hold) is not None:
        answer = await holds.await_decision(scope)
        if waiting.hold.kind == "question":
            context.tell(f"A person was asked: {setback.question}\nThey said: {as_text(answer.data)}")
        elif answer.decision == "resolve":
            return Value.of(answer.data)
        else:
            _start_over(turn, context, setback, answer)
    turn.setback, turn.attempts = None, turn.attempts.renewed()
    turn.begin_again()
    return None


async def _triage(scope: Scope, turn: Turn, setback: PendingFailure, args: Value) -> None:
    name = scope.definition.team.triage
    if name is None or scope.is_aside or setback.error.code == "agent_paused":
        return
    agent = scope.definition.agents[scope.agent]
    brief = {
        "duty": TRIAGE_DUTY,
        "agent": f"{agent.name}: {agent.description}",
        "its input": clip(as_text(args.shown), 4000),
        "its attempts": turn.attempts.log,
    }
    try:
        verdict = await ask_aside(scope, name, brief, setback.aside)
    except Failure as failure:
        scope.warn(f"the rules attribute a failure, since `{name}` could not: {failure.message}")
        return
    setback.by, setback.cause, setback.reason = name, verdict["cause"], clip(verdict["reason"], 1000)
    setback.question = clip(verdict.get("question") or setback.question or setback.reason, 1000)
    # Short enough for a summary to show it whole, since `retry` confirms it.
    setback.plan = clip(verdict.get("plan") or "", 500)


def _apply_remedy(
    scope: Scope, turn: Turn, setback: PendingFailure, args: Value, schema: JsonSchema | None
) -> None:
    models, error = scope.definition.models[scope.agent], setback.error
    action: Remedy = "hold" if scope.holds_failures and error.code != "agent_paused" else "fail"
    if setback.cause == "missing_information" and scope.holds_failures:
        action = "question"
    elif setback.cause == "transient" and setback.by != "rules" and not turn.second_chance:
        action, turn.second_chance = "retry", True
    elif turn.model_index + 1 < len(models):
        action = "fallback"
    scope.attribute(setback.cause, action, setback.reason or error.message, by=setback.by)

    sections = {"Attempts": turn.attempts.log, "Its input": describe_input(scope, args)}
    if action == "fail":
        raise Failure(error.code, error.message)
    if action == "fallback":
        turn.model_index += 1
        scope.warn(f"{error.message}; `{models[turn.model_index]}` takes over")
    elif action == "question":
        headline = f"`{scope.agent}` needs to know: {setback.question}"
        holds.open_hold(scope, "question", headline, sections, data_schema=holds.ANY_ANSWER)
    elif action == "hold":
        found = {
            "Cause": [": ".join(filter(None, [f"{setback.cause}, says {setback.by}", setback.reason]))],
            "Another plan, which `retry` confirms": [setback.plan] if setback.plan else [],
            "Calls that were not approved": list(turn.declined.values()),
            "Already done, and not repeated": [
                name for name in turn.ran if scope.definition.tools[name].effect != "read"
            ],
        }
        headline = f"{error.code}: {error.message}"
        holds.open_hold(
            scope, "failure", headline, found | sections, data_schema=schema or {"type": "string"}
        )


def _start_over(turn: Turn, context: Context, setback: PendingFailure, answer: Answer) -> None:
    if setback.plan:
        context.tell(f"A person has confirmed this plan: {setback.plan}")
    if answer.note:
        context.tell(f"A person says: {answer.note}")
    turn.model_index, turn.tool_rounds, turn.declined = 0, 0, {}

"""What follows a refused answer, and what follows once an agent's attempts have run out.

That is another try, a question, a fallback model, or a hold.
"""

from retinue.schemas.envelope import Error
from retinue.schemas.errors import ErrorCode, Failure, clip
from retinue.schemas.hold import Answer
from retinue.schemas.payloads.calls import ModelReply
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.triage import TRIAGE_DUTY, Cause, Remedy
from retinue.schemas.values.value import Value, as_text
from retinue.teams.expressions.syntax import bare
from retinue.workflows.agent.guards import ErrorState, NotPassed
from retinue.workflows.calls import breakers
from retinue.workflows.context.turn_context import Context
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import describe_input
from retinue.workflows.policy.attribution import asks_for_information
from retinue.workflows.policy.output_parsing import Refusal, without_thoughts
from retinue.workflows.state.assignments import ask_aside
from retinue.workflows.state.frames import PendingFailure, Turn
from retinue.workflows.state.scope import Scope


async def refuse(scope: Scope, turn: Turn, context: Context, reply: ModelReply, refusal: Refusal) -> None:
    """Tell the agent why its answer was refused, and have it try again if it has an attempt left."""
    agent, reason = scope.definition.agents[scope.agent], str(refusal)
    scope.record("answer_refused", {"attempt": turn.attempts.made}, {"reason": reason})
    context.add_answer(reply, refusal=f"Your answer was refused: {reason}. Answer again.")
    turn.begin_again()
    turn.attempts.note(f"refused, because {reason}")

    said = without_thoughts(reply.text)
    question = said if not isinstance(refusal, NotPassed) and asks_for_information(said) else ""
    if isinstance(refusal, ErrorState) and not scope.state.mode.trial:
        # The next request waits for a person, so this uses up no attempt.
        await breakers.report(scope, turn, "broken", f"`{bare(agent.breaker.freeze_when or '')}` holds")
    elif (question and scope.holds_failures) or not turn.attempts.retry_after_refusal(agent.retries):
        failure = Failure(_code_of(reply, refusal), f"`{agent.name}` gave no acceptable answer: {reason}")
        cause: Cause = "missing_information" if question else "beyond_model"
        turn.fail(PendingFailure(error=Error.of(failure), cause=cause, question=question))
    else:
        scope.attribute("transient", "retry", reason)


def _code_of(reply: ModelReply, refusal: Refusal) -> ErrorCode:
    if reply.finish == "declined":
        return "model_error"
    return "validation_failed" if isinstance(refusal, NotPassed) else "invalid_output"


async def recover(scope: Scope, turn: Turn, context: Context, schema: JsonSchema | None) -> Value | None:
    """The step's result if a person gives one, or None if the agent is to try again."""
    pending = turn.failure
    assert pending is not None
    if scope.hold is None:
        await _triage(scope, turn, pending)
        _apply_remedy(scope, turn, pending, schema)
    if (waiting := scope.hold) is not None:
        answer = await holds.await_decision(scope)
        if waiting.hold.kind == "question":
            context.tell(f"A person was asked: {pending.question}\nThey said: {as_text(answer.data)}")
        elif answer.decision == "resolve":
            return Value.of(answer.data)
        else:
            _start_over(turn, context, pending, answer)
    turn.attempts = turn.attempts.renewed()
    turn.begin_again()
    return None


async def _triage(scope: Scope, turn: Turn, pending: PendingFailure) -> None:
    name = scope.definition.team.triage
    if name is None or scope.is_aside or pending.error.code == "agent_paused":
        return
    agent = scope.definition.agents[scope.agent]
    brief = {
        "duty": TRIAGE_DUTY,
        "agent": f"{agent.name}: {agent.description}",
        "its input": clip(as_text(scope.args.shown), 4000),
        "its attempts": turn.attempts.log,
    }
    try:
        verdict = await ask_aside(scope, name, brief, pending.aside)
    except Failure as failure:
        scope.warn(f"the rules attribute a failure, since `{name}` could not: {failure.message}")
        return
    pending.by, pending.cause, pending.reason = name, verdict["cause"], clip(verdict["reason"], 1000)
    pending.question = clip(verdict.get("question") or pending.question or pending.reason, 1000)
    # Short enough for a summary to show it whole, since `retry` confirms it.
    pending.plan = clip(verdict.get("plan") or "", 500)


def _apply_remedy(scope: Scope, turn: Turn, pending: PendingFailure, schema: JsonSchema | None) -> None:
    models, error = scope.definition.models[scope.agent], pending.error
    action: Remedy = "hold" if scope.holds_failures and error.code != "agent_paused" else "fail"
    if pending.cause == "missing_information" and scope.holds_failures:
        action = "question"
    elif pending.cause == "transient" and pending.by != "rules" and not turn.second_chance:
        action, turn.second_chance = "retry", True
    elif turn.model_index + 1 < len(models):
        action = "fallback"
    scope.attribute(pending.cause, action, pending.reason or error.message, by=pending.by)

    sections = {"Attempts": turn.attempts.log, "Its input": describe_input(scope, scope.args)}
    if action == "fail":
        raise Failure(error.code, error.message)
    if action == "fallback":
        turn.model_index += 1
        scope.warn(f"{error.message}; `{models[turn.model_index]}` takes over")
    elif action == "question":
        headline = f"`{scope.agent}` needs to know: {pending.question}"
        holds.open_hold(scope, "question", headline, sections, data_schema=holds.ANY_ANSWER)
    elif action == "hold":
        found = {
            "Cause": [": ".join(filter(None, [f"{pending.cause}, says {pending.by}", pending.reason]))],
            "Another plan, which `retry` confirms": [pending.plan] if pending.plan else [],
            "Calls that were not approved": list(turn.declined.values()),
            "Already done, and not repeated": [
                name for name in turn.ran if scope.definition.tools[name].effect != "read"
            ],
        }
        headline = f"{error.code}: {error.message}"
        holds.open_hold(
            scope, "failure", headline, found | sections, data_schema=schema or {"type": "string"}
        )


def _start_over(turn: Turn, context: Context, pending: PendingFailure, answer: Answer) -> None:
    if pending.plan:
        context.tell(f"A person has confirmed this plan: {pending.plan}")
    if answer.note:
        context.tell(f"A person says: {answer.note}")
    turn.model_index, turn.tool_rounds, turn.declined = 0, 0, {}

"""The guards that an agent's answer has to pass. Each takes a `Candidate`, and raises a `Refusal` or not."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from retinue.schemas.errors import Failure
from retinue.schemas.payloads.calls import ModelReply
from retinue.schemas.payloads.functions import ValidateAnswer
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.contract import Dispatch
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import Value
from retinue.teams.expressions.syntax import bare
from retinue.teams.validation import mismatch
from retinue.workflows.agent import roles
from retinue.workflows.agent.judging import ask_judge
from retinue.workflows.policy.attribution import is_refusal
from retinue.workflows.policy.forms import parse_form
from retinue.workflows.policy.output_parsing import Refusal, parse_output, refuse_inexact, without_thoughts
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Turn
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import decide, make_value


class ErrorState(Refusal):
    """The answer meets the breaker's `freeze_when`."""


class NotPassed(Refusal):
    """The step's validator has objected."""


@dataclass
class Candidate:
    """An answer that has been parsed, and all that a guard may need to judge it."""

    scope: Scope
    step: Assignment
    turn: Turn
    visible: dict[str, Value]
    output: Any
    _value: Value | None = None

    @property
    def agent(self) -> Agent:
        return self.scope.definition.agents[self.step.agent]

    @property
    def dispatch(self) -> Dispatch:
        dispatch = self.scope.frames[-1].dispatch
        assert dispatch is not None
        return dispatch

    async def value(self) -> Value:
        """The answer as a step's result. A large one is stored, once."""
        if self._value is None:
            self._value = await make_value(self.scope, self.output)
        return self._value

    async def meets(self, key: str, condition: str) -> bool:
        output = await self.value()
        try:
            return await decide(self.scope, key, condition, output=output, **self.visible)
        except Failure as failure:
            raise Refusal(f"a check could not be made, {failure.message}") from None


Guard = Callable[[Candidate], Awaitable[None]]


async def _words(answer: Candidate) -> None:
    await roles.guard_words(answer.scope, answer.agent, answer.turn, answer.dispatch, answer.output)


async def _contract(answer: Candidate) -> None:
    await roles.guard_contract(answer.scope, answer.agent, answer.turn, answer.output)
    # Revision 1 stored a large answer at this point, and a replay has to do the same.
    await answer.value()


async def _freeze_when(answer: Candidate) -> None:
    if (condition := answer.agent.breaker.freeze_when) and await answer.meets("freeze_when", condition):
        raise ErrorState("it reports an error state")


async def _required_tools(answer: Candidate) -> None:
    for name in answer.step.requires:
        if name not in answer.turn.ran:
            raise Refusal(f"`{name}` has not run successfully, and the answer counts only once it has")


async def _own_class(answer: Candidate) -> None:
    scope, name = answer.scope, answer.agent.name
    if name in scope.definition.validated:
        request = ValidateAnswer(agent=name, answer=await answer.value())
        if reason := await scope.compute(request, str, f"run the validators of {name}'s class"):
            raise Refusal(f"it is not valid: {reason}")


async def _checks(answer: Candidate) -> None:
    for check in answer.agent.checks:
        if not await answer.meets("checks", check):
            raise Refusal(f"it fails the check `{bare(check)}`")


async def _rules(answer: Candidate) -> None:
    for rule in answer.agent.rules:
        if rule.check and not await answer.meets("checks", rule.check):
            raise Refusal(f"it breaks this rule: {rule.rule}")


async def _validator(answer: Candidate) -> None:
    if (validator := answer.step.validator) is None:
        return
    scope, turn = answer.scope, answer.turn
    work = {"input": scope.args, "output": await answer.value()}
    if reason := await ask_judge(scope, validator, work, turn.judgement, attempt=turn.attempts.made):
        raise NotPassed(f"`{validator}` did not pass it, and hears no argument: {reason}")


# The cheap ones come first, so that a validator is paid only for an answer that passes the rest.
GUARDS: list[Guard] = [
    _words,
    _contract,
    _freeze_when,
    _required_tools,
    _own_class,
    _checks,
    _rules,
    _validator,
]
FORM_GUARDS: list[Guard] = [_words]
"""For a plan or a handoff, which is given in place of an answer."""


async def check_answer(
    scope: Scope,
    step: Assignment,
    turn: Turn,
    visible: dict[str, Value],
    schema: JsonSchema | None,
    reply: ModelReply,
) -> Value:
    """Parse a reply and put it through the guards. Returns the step's result, or raises a `Refusal`."""
    _check_finish(scope, reply, schema)
    form = step.form
    filled = parse_form(reply.text, form, schema) if form else None
    output = (
        _parse(scope, scope.definition.agents[step.agent], reply.text, schema) if filled is None else filled
    )
    answer = Candidate(scope, step, turn, visible, output)
    if scope.state.mode.is_guarded:
        for guard in GUARDS if filled is None else FORM_GUARDS:
            await guard(answer)
    if form and filled is not None:
        form.used = True
        return Value.of(filled)
    return await answer.value()


def _check_finish(scope: Scope, reply: ModelReply, schema: JsonSchema | None) -> None:
    """A declined reply stands as the answer if it has text and the step needs no data."""
    if reply.finish == "cut_off":
        raise Refusal("the reply was cut off at `max_tokens`, so it has to be shorter")
    if reply.finish != "declined":
        return
    said, is_text = without_thoughts(reply.text), schema in (None, {"type": "string"})
    if not (said and is_text) or scope.state.revision == 1:
        raise Refusal(f"the model declined ({reply.text[:300] or 'it gave no reason'})")
    if not is_refusal(said):
        scope.warn(f"the provider marked the answer of `{scope.agent}` as declined, and may have cut it")


def _parse(scope: Scope, agent: Agent, text: str, schema: JsonSchema | None) -> Any:
    output = roles.normalize_evidence(agent, parse_output(text, schema))
    try:
        Value.of(output)
    except Failure as failure:
        raise Refusal(failure.message) from None
    if scope.state.revision > 1:
        refuse_inexact(text, output)
    if schema is not None and (reason := mismatch(output, schema, checks_formats=scope.state.revision > 1)):
        raise Refusal(f"it does not match the schema: {reason}")
    return output

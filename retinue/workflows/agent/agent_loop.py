"""The agent loop: ask the model, run the tools that it calls, and judge its answer."""

from dataclasses import dataclass
from typing import Any

from retinue.schemas.envelope import Error
from retinue.schemas.errors import ErrorCode, Failure
from retinue.schemas.image import images_in
from retinue.schemas.limits import DEFAULT_MAX_TURNS
from retinue.schemas.payloads.calls import ModelCall, ModelReply, Round
from retinue.schemas.payloads.memory_calls import Question
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.fields import JsonSchema, allowing, json_schema
from retinue.schemas.team_file.steps import AgentStep
from retinue.schemas.team_file.triage import Cause
from retinue.schemas.value import Value, as_text, canonical
from retinue.teams.expressions.syntax import bare, names_in
from retinue.teams.validation import mismatch
from retinue.workflows.agent import reviews, roles
from retinue.workflows.agent.judging import ask_judge
from retinue.workflows.agent.recovery import recover
from retinue.workflows.agent.tool_round import ToolRound, tool_offers
from retinue.workflows.calls import breakers
from retinue.workflows.calls.model_calls import AttemptsSpent
from retinue.workflows.context import history
from retinue.workflows.context.instructions import Paragraph, join_paragraphs, paragraphs_for
from retinue.workflows.context.revision1 import ShortContext
from retinue.workflows.context.turn_context import Context, WholeContext
from retinue.workflows.memory import anchors, caching
from retinue.workflows.policy.attribution import asks_for_information, is_refusal
from retinue.workflows.policy.forms import parse_form
from retinue.workflows.policy.output_parsing import Refusal, parse_output, without_thoughts
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Frame, PendingFailure, Turn
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import decide, evaluate, load_data, make_value

_LOAD_PER_BYTE_JUDGED = 8
_SHARED = ("id", "agent", "input", "requires", "validator", "review")


async def take_turn(step: AgentStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    agent = scope.definition.agents[step.agent]
    assignment = (
        step
        if isinstance(step, Assignment)
        else Assignment(**{key: it for key, it in step if key in _SHARED})
    )
    turn = frame.progress = frame.progress or _new_turn(assignment)
    assert isinstance(turn, Turn)
    if step.review is not None:
        scope = scope.with_write_log(turn.writes)
    visible = {"args": frame.args, "previous": previous} | assignment.visible
    if not turn.is_admitted:
        await _admit(step, assignment, scope, frame, turn, visible)
    assert frame.dispatch is not None
    schema, asked_for = await _build_schemas(scope, assignment, turn, visible)
    instructions = await load_data(
        scope, await evaluate(scope, agent.instructions, **visible), "`instructions`"
    )
    paragraphs = paragraphs_for(
        agent,
        as_text(instructions),
        [*roles.duties(agent, turn, frame.dispatch), Paragraph(assignment.duty, assignment.duty_varies)],
        [scope.definition.tools[name].wire_name for name in step.requires],
        asked_for,
        schema_varies=assignment.duty_varies or agent.schema_varies,
    )
    make_context = ShortContext if scope.state.revision == 1 else WholeContext
    context: Context = make_context(
        scope, assignment, frame, turn, paragraphs, tool_offers(scope.definition, agent)
    )
    tool_round = ToolRound(scope, agent, turn, context, visible, step.requires)
    question = None
    if not (turn.anchors or context.remembers):
        question = caching.question_for(scope, agent, step, join_paragraphs(paragraphs), frame.args)
    loop = _Loop(scope, assignment, agent, turn, frame, tool_round, context, schema, asked_for, question)
    result = await loop.run()
    if step.review is not None:
        await reviews.sample_for_review(scope, step.review, visible, result, turn.writes)
    return result


async def _admit(
    step: AgentStep, assignment: Assignment, scope: Scope, frame: Frame, turn: Turn, visible: dict[str, Value]
) -> None:
    await roles.admit(step, scope, frame, turn, visible)
    # A judge sees only the work, and so does whoever else the engine consults.
    if scope.state.has_anchors and not (scope.is_aside or assignment.is_consultation):
        names = {**scope.names, **visible}
        shown = await anchors.select_for_turn(
            scope,
            frame.args,
            [names[it] for it in names_in(step.input) if it in names],
            with_answers=scope.state.revision == 1 or history.is_given_the_message(scope, assignment, frame),
        )
        turn.anchors, turn.shown = anchors.format_for_prompt(scope, shown), [it.id for it in shown]
    if scope.definition.agents[step.agent].deals_in_images:
        turn.images = images_in(as_text(await load_data(scope, frame.args, "an input with images")))
    turn.is_admitted = True


def _new_turn(assignment: Assignment) -> Turn:
    turn = Turn()
    for write in assignment.writes:
        turn.record.setdefault(write.signature, []).append(
            f"This call has been made already. It gave: {write.told}"
        )
    return turn


async def _build_schemas(
    scope: Scope, step: Assignment, turn: Turn, visible: dict[str, Value]
) -> tuple[JsonSchema | None, JsonSchema | None]:
    """The schema by which the answer is judged, and the one that the model is asked for."""
    if (form := step.form) and form.required:
        return form.schema, form.schema
    specs = [
        roles.answer_spec(scope.definition.agents[step.agent], turn, as_asked=it) for it in (False, True)
    ]
    schema = await _build_output_schema(scope, specs[0], visible)
    asked_for = schema if specs[0] == specs[1] else await _build_output_schema(scope, specs[1], visible)
    return schema, {"anyOf": [asked_for, form.schema]} if form and schema and form.offered else asked_for


async def _build_output_schema(scope: Scope, spec: Any, visible: dict[str, Value]) -> JsonSchema | None:
    if spec is None:
        return None
    computed: dict[str, JsonSchema] = {}
    json_schema(spec, one_of=lambda expression, _at: computed.setdefault(expression, {}))
    for expression in computed:
        values = await load_data(scope, await evaluate(scope, expression, **visible), "the list of `one_of`")
        if not (isinstance(values, list) and values):
            raise Failure(
                "expression_error", f"`one_of: {bare(expression)}` gives no list of values to choose from"
            )
        computed[expression] = allowing(list({canonical(value): value for value in values}.values()))
    return json_schema(spec, one_of=lambda expression, _at: computed[expression])


@dataclass(frozen=True)
class _Loop:
    scope: Scope
    step: Assignment
    agent: Agent
    turn: Turn
    frame: Frame
    tool_round: ToolRound
    context: Context
    schema: JsonSchema | None
    asked_for: JsonSchema | None
    """The schema sent to the model: that of the answer, or of the answer and the form allowed in its place."""
    question: Question | None
    """The cache lookup for this turn. None if the turn cannot use the cache."""

    @property
    def input(self) -> Value:
        return self.frame.args

    async def run(self) -> Value:
        turn, result = self.turn, None
        while result is None:
            if turn.round is not None:
                await self.tool_round.finish_round()
            elif turn.setback is not None:
                result = await recover(self.scope, turn, self.context, self.input, self.schema)
            elif turn.answer is not None:
                result = await self._judge(turn.answer)
            elif self.question is not None and not turn.has_recalled:
                turn.recalled, turn.has_recalled = (
                    await caching.look_up_answer(self.scope, self.question),
                    True,
                )
                turn.answer = ModelReply(text=turn.recalled.text) if turn.recalled else None
            else:
                try:
                    if reply := await self.context.ask(self._build_call()):
                        self._take(reply)
                except AttemptsSpent as failure:
                    turn.setback = PendingFailure(error=Error.of(failure), cause=failure.cause)
                except breakers.Paused as failure:
                    turn.setback = PendingFailure(error=Error.of(failure), cause="transient")
        return result

    def _build_call(self) -> ModelCall:
        definition = self.scope.definition
        return ModelCall(
            agent=self.agent.name,
            model=definition.models[self.agent.name][self.turn.model_index],
            timeout=self.agent.timeout,
            is_signed=bool(self.agent.accepts_from) and self.scope.state.manner.is_guarded,
            ran=[definition.tools[name].wire_name for name in self.turn.ran],
            still_required=[definition.tools[name].wire_name for name in self._not_yet_run()],
            output_schema=self.asked_for,
            tenant=self.scope.state.chain.tenant,
            caller=breakers.caller_of(self.scope),
            is_fallback=self.turn.model_index > 0,
        )

    def _not_yet_run(self) -> list[str]:
        return [name for name in self.step.requires if name not in self.turn.ran]

    def _take(self, reply: ModelReply) -> None:
        turn = self.turn
        if not (reply.calls and reply.finish == "complete"):
            turn.answer = reply
            return
        turn.attempts.succeeded()
        turn.tool_rounds += 1
        if turn.tool_rounds >= (turns := self.agent.max_turns or DEFAULT_MAX_TURNS):
            # The model would never see these calls' results, so they are not made.
            raise Failure("loop_limit", f"`{self.agent.name}` gave no answer within its {turns} `max_turns`")
        turn.round = Round(message=reply.message, calls=reply.calls)
        self.context.begin_round(reply)

    async def _judge(self, reply: ModelReply) -> Value | None:
        """Validate the model's answer. Returns the step's result, or None if the answer is refused."""
        scope, turn = self.scope, self.turn
        await scope.run.scheduler.make_room(len(reply.text) * _LOAD_PER_BYTE_JUDGED)
        try:
            result = await self._validate(reply)
            await caching.record_answer(scope, turn, self.question, reply.text)
            self.context.add_answer(reply)
            return result
        except Refusal as refusal:
            if turn.recalled is not None:
                turn.recalled = None
                turn.begin_again()
                return None
            reason, broken, judged = (
                str(refusal),
                isinstance(refusal, _ErrorState),
                isinstance(refusal, _NotPassed),
            )
        scope.record("answer_refused", {"attempt": turn.attempts.made}, {"reason": reason})
        self.context.add_answer(reply, refusal=f"Your answer was refused: {reason}. Answer again.")
        turn.begin_again()
        turn.attempts.note(f"refused, because {reason}")

        code: ErrorCode = (
            "model_error"
            if reply.finish == "declined"
            else "validation_failed"
            if judged
            else "invalid_output"
        )
        error = Error.of(Failure(code, f"`{self.agent.name}` gave no acceptable answer: {reason}"))
        question = said if not judged and asks_for_information(said := without_thoughts(reply.text)) else ""
        cause: Cause = "missing_information" if question else "beyond_model"
        if broken and not scope.state.manner.trial:
            # The next request waits for a person, so this uses up no attempt.
            await breakers.report(
                scope, turn, "broken", f"`{bare(self.agent.breaker.freeze_when or '')}` holds"
            )
        elif (question and scope.holds_failures) or not turn.attempts.retry_after_refusal(self.agent.retries):
            turn.setback = PendingFailure(error=error, cause=cause, question=question)
        else:
            scope.attribute("transient", "retry", reason)
        return None

    async def _validate(self, reply: ModelReply) -> Value:
        if reply.finish == "cut_off":
            raise Refusal("the reply was cut off at `max_tokens`, so it has to be shorter")
        if reply.finish == "declined":
            self._take_as_answer(reply)
        assert self.frame.dispatch is not None
        if (form := self.step.form) and (filled := parse_form(reply.text, form, self.schema)) is not None:
            if self.scope.state.manner.is_guarded:
                await roles.guard_words(self.scope, self.agent, self.turn, self.frame.dispatch, filled)
            form.used = True
            return Value.of(filled)
        output = roles.normalize_evidence(self.agent, parse_output(reply.text, self.schema))
        try:
            Value.of(output)
        except Failure as failure:
            raise Refusal(failure.message) from None
        if self.schema is not None and (reason := mismatch(output, self.schema)):
            raise Refusal(f"it does not match the schema: {reason}")
        if not self.scope.state.manner.is_guarded:
            return await make_value(self.scope, output)
        await roles.guard(self.scope, self.agent, self.turn, self.frame.dispatch, output)
        result = await make_value(self.scope, output)
        if self.agent.breaker.freeze_when and await self._check_condition(
            "freeze_when", self.agent.breaker.freeze_when, result
        ):
            raise _ErrorState("it reports an error state")
        if missing := self._not_yet_run():
            raise Refusal(f"`{missing[0]}` has not run successfully, and the answer counts only once it has")
        for check in self.agent.checks:
            if not await self._check_condition("checks", check, result):
                raise Refusal(f"it fails the check `{bare(check)}`")
        for rule in self.agent.rules:
            if rule.check and not await self._check_condition("checks", rule.check, result):
                raise Refusal(f"it breaks this rule: {rule.rule}")
        if (validator := self.step.validator) is not None:
            work, turn = {"input": self.input, "output": result}, self.turn
            facts: Any = {"kind": "validator", "attempt": turn.attempts.made}
            if reason := await ask_judge(self.scope, validator, work, turn.judgement, **facts):
                raise _NotPassed(f"`{validator}` did not pass it, and hears no argument: {reason}")
        return result

    def _take_as_answer(self, declined: ModelReply) -> None:
        """Let a declined reply stand as the answer if it has text and the step needs no data, or raise."""
        said, is_text = without_thoughts(declined.text), self.schema in (None, {"type": "string"})
        if not (said and is_text) or self.scope.state.revision == 1:
            raise Refusal(f"the model declined ({declined.text[:300] or 'it gave no reason'})")
        if not is_refusal(said):
            self.scope.warn(
                f"the provider marked the answer of `{self.agent.name}` as declined, and may have cut it"
            )

    async def _check_condition(self, key: str, condition: str, output: Value) -> bool:
        try:
            return await decide(self.scope, key, condition, output=output, **self.tool_round.visible)
        except Failure as failure:
            raise Refusal(f"a check could not be made, {failure.message}") from None


class _ErrorState(Refusal):
    pass


class _NotPassed(Refusal):
    pass

"""The agent loop: ask the model, run the tools that it calls, and judge its answer."""

from dataclasses import dataclass

from retinue.schemas.envelope import Error
from retinue.schemas.errors import Failure
from retinue.schemas.limits import DEFAULT_MAX_TURNS
from retinue.schemas.payloads.calls import ModelCall, ModelReply, Round, Streaming
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.values.value import Value
from retinue.workflows.agent import recovery
from retinue.workflows.agent.guards import check_answer
from retinue.workflows.agent.output_schemas import OutputSchemas
from retinue.workflows.agent.tool_round import ToolRound
from retinue.workflows.calls import breakers
from retinue.workflows.calls.model_calls import AttemptsSpent
from retinue.workflows.context.turn_context import Context
from retinue.workflows.memory.caching import AnswerCache
from retinue.workflows.policy.output_parsing import Refusal, is_all_reasoning
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import PendingFailure, Turn
from retinue.workflows.state.scope import Scope

_LOAD_PER_BYTE_JUDGED = 8


@dataclass(frozen=True)
class AgentLoop:
    scope: Scope
    step: Assignment
    agent: Agent
    turn: Turn
    context: Context
    tool_round: ToolRound
    schemas: OutputSchemas
    cache: AnswerCache

    async def run(self) -> Value:
        """Each phase sets the next in `turn`, so a continued run goes on where the last one stopped."""
        result = None
        while result is None:
            match self.turn.phase:
                case "ask":
                    await self._ask()
                case "tools":
                    await self.tool_round.finish()
                case "judge":
                    result = await self._judge()
                case "recover":
                    result = await recovery.recover(
                        self.scope, self.turn, self.context, self.schemas.judged_by
                    )
        return result

    async def _ask(self) -> None:
        turn = self.turn
        try:
            reply = await self.cache.look_up() or await self.context.ask(self._build_call())
        except (AttemptsSpent, breakers.Paused) as failure:
            cause = failure.cause if isinstance(failure, AttemptsSpent) else "transient"
            turn.fail(PendingFailure(error=Error.of(failure), cause=cause))
            return
        if reply is None:
            return  # The transcript was compacted, or the request has to be made smaller.
        if reply.calls and reply.finish == "complete":
            self._begin_round(reply)
        elif is_all_reasoning(reply) and self.scope.state.revision > 1:
            # The model cannot be told to reason less, so another attempt would be billed for the same.
            message = (
                f"`{self.agent.name}` spent all of `max_tokens` on reasoning, and gave no answer; "
                "raise `llm.max_tokens`, or lower `llm.reasoning`"
            )
            turn.attempts.note(message)
            turn.fail(
                PendingFailure(error=Error(code="invalid_output", message=message), cause="beyond_model")
            )
        else:
            turn.submit(reply)

    def _begin_round(self, reply: ModelReply) -> None:
        turn = self.turn
        turn.attempts.succeeded()
        turn.tool_rounds += 1
        if turn.tool_rounds >= (turns := self.agent.max_turns or DEFAULT_MAX_TURNS):
            # The model would never see these calls' results, so they are not made.
            raise Failure("loop_limit", f"`{self.agent.name}` gave no answer within its {turns} `max_turns`")
        turn.begin_round(Round(message=reply.message, calls=reply.calls))
        self.context.begin_round(reply)

    async def _judge(self) -> Value | None:
        """Returns the step's result, or None if the answer is refused."""
        scope, turn, reply = self.scope, self.turn, self.turn.answer
        assert reply is not None
        await scope.run.scheduler.make_room(len(reply.text) * _LOAD_PER_BYTE_JUDGED)
        try:
            result = await check_answer(
                scope, self.step, turn, self.tool_round.visible, self.schemas.judged_by, reply
            )
        except Refusal as refusal:
            if not self.cache.discard_hit():
                await recovery.refuse(scope, turn, self.context, reply, refusal)
            return None
        await self.cache.accept(reply.text)
        self.context.add_answer(reply)
        return result

    def _build_call(self) -> ModelCall:
        definition, turn = self.scope.definition, self.turn
        still_required = [
            definition.tools[name].wire_name for name in self.step.requires if name not in turn.ran
        ]
        # An answer that comes before a required tool has run is refused.
        stream = "" if still_required else self.scope.stream
        return ModelCall(
            agent=self.agent.name,
            model=definition.models[self.agent.name][turn.model_index],
            timeout=self.agent.timeout,
            is_signed=bool(self.agent.accepts_from) and self.scope.state.mode.is_guarded,
            ran=[definition.tools[name].wire_name for name in turn.ran],
            still_required=still_required,
            streaming=Streaming(stream=stream) if stream else None,
            stream_timeout=self.agent.stream_timeout,
            output_schema=self.schemas.asked_for,
            tenant=self.scope.state.chain.tenant,
            caller=breakers.caller_of(self.scope),
            is_fallback=turn.model_index > 0,
        )

"""Carries out one call of a function, with the code that a step of the same kind would use."""

from dataclasses import dataclass, replace
from typing import Literal

from temporalio import workflow

from retinue.schemas.envelope import Error
from retinue.schemas.errors import ErrorCode, Failure, clip, suggest
from retinue.schemas.payloads.functions import (
    AskAgent,
    AskModel,
    AskPerson,
    AwaitSignal,
    CallTool,
    ContextCall,
    Outcome,
    ReadClock,
)
from retinue.schemas.signal import SLEEP_TOOL, WAIT_TOOL
from retinue.schemas.team_file.definition import HUMAN_ASK
from retinue.schemas.team_file.steps import HoldSettings, RunStep
from retinue.schemas.values.value import NONE, Value
from retinue.transcripts import wording
from retinue.workflows.agent.grants import bind, is_plain_read, needs_approval
from retinue.workflows.calls.planned_call import Declined, NothingDone
from retinue.workflows.calls.tool_attempts import record_turned_down
from retinue.workflows.calls.tool_calls import ToolCall
from retinue.workflows.functions.model_relay import ask_model
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import describe_input, reach_of, undo_of
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Call, FunctionProgress, OpenCall, Track, Turn
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope
from retinue.workflows.waits.waits import begin_wait, finish_wait, in_seconds

# An agent has given no usable answer. Any other failure ends the step, and the function is not told.
_CATCHABLE: tuple[ErrorCode, ...] = (
    *("invalid_input", "invalid_output", "validation_failed", "loop_limit"),
    *("model_error", "timeout", "agent_paused"),
)
_WAITING = (HUMAN_ASK, SLEEP_TOOL, WAIT_TOOL)
_MAY_REPEAT = (
    "The function ran again and took another way, after it had written or had an approval. "
    "This may do the same AGAIN, or may not be what was approved."
)


@dataclass(frozen=True)
class ContextCalls:
    step: RunStep
    path: str
    progress: FunctionProgress
    visible: dict[str, Value]
    """The step's `args` and `previous`."""

    async def carry_out(self, scope: Scope, key: str, call: OpenCall) -> Outcome:
        asked, progress = call.asked, self.progress
        scope = replace(
            scope,
            approval=progress.approval or scope.approval,
            caution=_MAY_REPEAT if progress.may_repeat_writes else "",
        )
        match asked:
            case AskModel():
                call.turn = call.turn or Turn()
                return await ask_model(scope, progress, key, asked, call.turn)
            case CallTool():
                call.call = call.call or Call()
                return await self._call_tool(scope, key, asked, call.call)
            case AskAgent():
                call.track = call.track or Track(previous=asked.input)
                return await self._ask_agent(scope, key, asked, call.track)
            case AskPerson():
                return Outcome(key=key, result=await self._ask_person(scope, asked))
            case AwaitSignal():
                return await _wait(scope, key, asked)
            case ReadClock():
                return Outcome(key=key, result=Value.of(workflow.now().isoformat()))

    @staticmethod
    def only_reads(asked: ContextCall) -> bool:
        """Whether a call that has made no write can be made again without troubling anybody."""
        return isinstance(asked, AskModel | AskAgent) or (
            isinstance(asked, CallTool) and asked.tool not in _WAITING
        )

    @property
    def _unfinished(self) -> list[Work]:
        return [Work(f"{self.path}[{number}]") for number in self.progress.unfinished]

    async def _ask_agent(self, scope: Scope, key: str, asked: AskAgent, track: Track) -> Outcome:
        if asked.agent not in self.step.may_ask:
            remedy = suggest(asked.agent, self.step.may_ask, "add it to the step's `agents`")
            return _failed(key, "invalid_input", f"the step may not ask `{clip(asked.agent, 200)}`; {remedy}")
        assignment = Assignment(id=asked.agent, agent=asked.agent, takes_over=self._unfinished)
        try:
            # Like a subtask, the turn takes no part in a conversation's history.
            return Outcome(
                key=key, result=await scope.run.perform(assignment, replace(scope, is_item=True), track)
            )
        except Failure as failure:
            if failure.code not in _CATCHABLE:
                raise
            return _failed(key, failure.code, failure.message)

    async def _call_tool(self, scope: Scope, key: str, asked: CallTool, call: Call) -> Outcome:
        progress = self.progress
        if (grant := next((it for it in self.step.tools if it.tool == asked.tool), None)) is None:
            remedy = suggest(asked.tool, [it.tool for it in self.step.tools], "add it to the step's `tools`")
            return _turn_down(scope, key, asked, "denied", f"the step is not granted this tool; {remedy}")
        arguments = await bind(scope, grant, asked.arguments, self.visible)
        spec, meant = arguments.spec, arguments.given
        given = asked.arguments.data or {}
        if bound := [name for name in grant.bind if name in given]:
            return _turn_down(scope, key, asked, "denied", f"the grant binds `{bound[0]}`, so leave it out")
        if not is_plain_read(scope.definition, grant) and spec.name != HUMAN_ASK:
            if (normalized := await arguments.normalize()).fault:
                return _turn_down(scope, key, asked, "error", normalized.fault.message)
            meant = normalized.result
        signature = arguments.sign_as(meant)
        if call.needs_approval is None:
            if asked.is_chosen and signature in progress.declined:
                return _failed(key, "tool_error", progress.declined[signature])
            call.needs_approval = await needs_approval(scope, grant, meant, self.visible)
            # The person was shown no more than one such call, so their approval does not cover a second.
            if spec.effect == "write" and scope.approval:
                call.is_repeat = progress.note_covered(scope.approval, signature)
        try:
            reply = await ToolCall(
                scope,
                call,
                spec,
                arguments,
                needs_approval=call.needs_approval or (signature in progress.declined),
                is_required=not asked.is_chosen,
                taken_over=self._unfinished,
                grant=grant,
                is_for_code=not asked.is_chosen,
            ).make()
        except NothingDone as nothing:
            if isinstance(nothing, Declined):
                progress.declined[signature] = str(nothing)
            said = str(nothing) if asked.is_chosen else str(nothing).removeprefix("Error: ")
            return _failed(key, "tool_error", said, wording.corrected(call.correction))
        return Outcome(key=key, result=reply.result, correction=wording.corrected(call.correction))

    async def _ask_person(self, scope: Scope, asked: AskPerson) -> Value:
        if scope.hold is None:
            await scope.checkpoint()
            definition = scope.definition
            roles = [definition.agents[name] for name in (self.step.id, *self.step.may_ask)]
            lines = [
                line
                for role in roles
                for grant in role.tools
                if (spec := definition.tools[grant.tool]).acts
                for line in [
                    f"`{role.name}` may call {grant.tool}",
                    f"Reach: {reach_of(spec)}",
                    *undo_of(scope, spec, grant.undo or spec.undo),
                ]
            ]
            sections = {"If approved": lines, "It was given": describe_input(scope, scope.args)}
            holds.open_hold(
                scope, "approval", asked.question, sections, settings=HoldSettings(timeout=asked.timeout)
            )
        answer = await holds.await_decision(scope)
        self.progress.approval = answer.hold_id
        return Value.of(answer.model_dump(include={"hold_id", "decision", "by", "note"}))


async def _wait(scope: Scope, key: str, asked: AwaitSignal) -> Outcome:
    if scope.path not in scope.state.waits:
        await scope.checkpoint()
        begin_wait(scope, asked.until or in_seconds(asked.seconds), asked.signal, asked.key)
    wait = scope.state.waits[scope.path]
    if (data := await finish_wait(scope)) is None and asked.signal:
        why = "a trial waits for no signal" if scope.state.mode.trial else "it did not come"
        return _failed(key, "timeout", f"the function waited for {wait}, and {why}")
    scope.learn_from("", data := NONE if data is None else data)
    return Outcome(key=key, result=data)


def _turn_down(
    scope: Scope, key: str, asked: CallTool, outcome: Literal["denied", "error"], reason: str
) -> Outcome:
    spec, name = scope.definition.tools.get(asked.tool), clip(asked.tool, 200)
    record_turned_down(scope, name, spec, asked.arguments.shown, outcome, reason)
    opening = outcome.capitalize() if asked.is_chosen else f"`{name}` was not called"
    return _failed(key, "tool_error", f"{opening}: {reason}")


def _failed(key: str, code: ErrorCode, message: str, correction: str = "") -> Outcome:
    return Outcome(key=key, error=Error(code=code, message=message), correction=correction)

"""The interpreter: runs a list of steps from the position in its `Track`, with a handler for each kind."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, singledispatch

from retinue.schemas.envelope import Error
from retinue.schemas.errors import Failure, clip
from retinue.schemas.team_file.agent import Grant
from retinue.schemas.team_file.steps import (
    AgentStep,
    ApprovalStep,
    FailStep,
    ForEachStep,
    HandoffStep,
    Judged,
    ParallelStep,
    PublishStep,
    RepeatStep,
    RunStep,
    SleepStep,
    Step,
    SupervisorStep,
    SwitchStep,
    TeamStep,
    ToolStep,
    WaitStep,
    visible_ids,
)
from retinue.schemas.values.value import Value, as_text
from retinue.teams.expressions.syntax import bare
from retinue.workflows.agent import roles
from retinue.workflows.agent.reviews import MOST_SAMPLES
from retinue.workflows.agent.turns import take_turn
from retinue.workflows.calls import resets
from retinue.workflows.calls.arguments import Arguments, arguments_for
from retinue.workflows.calls.tool_calls import ToolCall
from retinue.workflows.context import history
from retinue.workflows.functions.code_step import run_function
from retinue.workflows.memory import anchors
from retinue.workflows.shared.notices import notify_of_loop
from retinue.workflows.state.frames import BlockProgress, Call, FanOut, Frame, Track
from retinue.workflows.state.scope import Rejected, Scope, Stopped
from retinue.workflows.state.values import decide, evaluate, load_data
from retinue.workflows.steps import branching, step_events, waiting
from retinue.workflows.steps.approvals import seek_approval
from retinue.workflows.steps.handoff import hand_off
from retinue.workflows.steps.publishing import publish
from retinue.workflows.steps.supervisor import supervise
from retinue.workflows.subteams import delegate


async def run_steps(steps: Sequence[Step], scope: Scope, track: Track) -> Value:
    while track.index < len(steps):
        step = steps[track.index]
        try:
            if track.frame is None:
                await resets.confirm(scope)
            is_answer = step.id in scope.definition.streamed_steps
            result = await _run_step(step, _step_scope(step, scope, track, is_answer=is_answer), track)
        except (Failure, Stopped):
            _forget(scope, [*step.names, *visible_ids(steps[track.index + 1 :])])
            raise
        if result is None:
            _forget(scope, visible_ids([step]))
        else:
            if isinstance(step, ApprovalStep):
                track.approval = result.data["hold_id"]
            else:
                track.previous = result
            if track.frame and isinstance(inner := track.frame.progress, BlockProgress):
                track.approval = inner.track.approval or track.approval
            elif track.frame and isinstance(inner, FanOut):
                track.approval = inner.approval or track.approval
            if step.id in scope.definition.kept:
                scope.names[step.id] = result
        track.index, track.frame = track.index + 1, None
    return track.previous


async def run_flow(scope: Scope) -> Value:
    team = scope.definition.team
    result = await run_steps(team.flow, scope, scope.state.track)
    await resets.confirm(scope)
    if team.output is None:
        return result
    return await evaluate(scope, team.output, previous=result, args=scope.names["input"])


async def perform(step: Step, scope: Scope, track: Track) -> Value:
    """Run one step that the engine has made up. No expression can read it, so its id may be anything."""
    if track.index == 0:
        result = await _run_step(step, _step_scope(step, scope, track, is_answer=False), track)
        assert result is not None
        track.previous, track.index, track.frame = result, 1, None
    return track.previous


def _step_scope(step: Step, scope: Scope, track: Track, *, is_answer: bool) -> Scope:
    return replace(
        scope,
        is_answer=is_answer,
        step=step.id,
        path=f"{scope.path}/{step.id}".removeprefix("/"),
        agent=step.agent if isinstance(step, AgentStep) else "",
        approval=track.approval or scope.approval,
    )


def _forget(scope: Scope, step_ids: Iterable[str]) -> None:
    """Drop the results of these steps.

    Inside a `repeat`, a step that does not run would otherwise keep its result from the previous round.
    """
    for step_id in step_ids:
        scope.names.pop(step_id, None)


async def _run_step(step: Step, scope: Scope, track: Track) -> Value | None:
    """Run one step and record its start and end. Returns its result, or None if it is skipped."""
    previous = track.previous
    if track.frame is None:
        reviewed = isinstance(step, Judged) and step.review is not None
        await scope.checkpoint(until=lambda: not reviewed or len(scope.state.samples) < MOST_SAMPLES)
    try:
        if track.frame is None:
            if step.when and not await decide(scope, "when", step.when, previous=previous, args=scope.args):
                scope.record("step_skipped", {"kind": step.kind, "when": bare(step.when)})
                return None
            args = previous
            if step.input is not None:
                args = await evaluate(scope, step.input, previous=previous, args=scope.args)
            await anchors.store(scope, if_many=True)
            await history.spill_turns(scope)
            dispatch = (
                await roles.sign_for_step(step, scope, args, previous)
                if isinstance(step, AgentStep)
                else None
            )
            track.frame = step_events.begin(step, scope, args, dispatch)
            if (reuse := scope.state.take_reuse(scope.path)) and reuse.subject == step.identity:
                return step_events.reuse_result(step, scope, track.frame, reuse)
        if isinstance(step, AgentStep | ToolStep | ApprovalStep | TeamStep | RunStep | WaitStep | SleepStep):
            scope.run.working[scope.path] = None
        result = await _handle(
            step, replace(scope, frames=(*scope.frames, track.frame)), track.frame, previous
        )
    except Stopped as stop:
        step_events.end(step, scope, track.frame, "rejected" if isinstance(stop, Rejected) else "cancelled")
        raise
    except Exception as error:
        failure = Failure.of(error)
        step_events.end(step, scope, track.frame, "failed", error=Error.of(failure))
        if failure.code == "loop_limit":
            await notify_of_loop(scope, failure.message)
        raise failure from error
    step_events.end(step, scope, track.frame, "success", result)
    return result


@singledispatch
async def _handle(step: Step, scope: Scope, frame: Frame, previous: Value) -> Value:
    raise NotImplementedError(step.kind)


_handle.register(AgentStep, take_turn)
_handle.register(ApprovalStep, seek_approval)
_handle.register(SupervisorStep, supervise)
_handle.register(HandoffStep, hand_off)
_handle.register(RunStep, run_function)
_handle.register(TeamStep, delegate)
_handle.register(PublishStep, publish)
_handle.register(WaitStep, waiting.wait_for)
_handle.register(SleepStep, waiting.sleep)
_handle.register(ParallelStep, partial(branching.run_parallel, run_steps))
_handle.register(ForEachStep, partial(branching.run_for_each, run_steps))


@_handle.register
async def _run_tool(step: ToolStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    call = frame.progress = frame.progress or Call()
    assert isinstance(call, Call)
    spec = scope.definition.tools[step.tool]
    arguments = Arguments(scope, spec, await arguments_for(scope, spec, frame.args))
    grant = Grant(tool=step.tool, undo=step.undo) if step.undo else None
    return (await ToolCall(scope, call, spec, arguments, grant=grant).make()).result


@_handle.register
async def _run_switch(step: SwitchStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    if frame.progress is None:
        taken = None
        for number, case in enumerate(step.switch):
            if case.when is None or await decide(
                scope, "switch", case.when, args=frame.args, previous=previous
            ):
                taken, frame.progress = case, BlockProgress(number=number, track=Track(previous=frame.args))
                break
        _forget(
            scope, visible_ids([inner for case in step.switch if case is not taken for inner in case.steps])
        )
    if not isinstance(frame.progress, BlockProgress):
        return previous
    return await run_steps(step.switch[frame.progress.number].steps, scope, frame.progress.track)


@_handle.register
async def _run_repeat(step: RepeatStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    if frame.progress is None:
        _forget(scope, visible_ids(step.repeat))
        frame.progress = BlockProgress(number=0, track=Track(previous=frame.args))
    assert isinstance(frame.progress, BlockProgress)
    while True:
        number = frame.progress.number
        result = await run_steps(step.repeat, scope.at(number), frame.progress.track)
        if await decide(scope, "until", step.until, args=frame.args, previous=result):
            return result
        if number + 1 >= step.max:
            message = f"`{bare(step.until)}` did not hold after {step.max} rounds of `{step.id}`"
            if step.on_max == "fail":
                raise Failure("loop_limit", message)
            scope.warn(f"{message}, so its last result is kept")
            return result
        frame.progress = BlockProgress(number=number + 1, track=Track(previous=result))


@_handle.register
async def _run_fail(step: FailStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    text = await evaluate(scope, step.fail, args=frame.args, previous=previous)
    raise Failure("flow_failed", clip(as_text(await load_data(scope, text, "the text of `fail`")), 4000))

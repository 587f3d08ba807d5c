"""The interpreter: runs a list of steps from wherever its track stands. Each kind has one handler."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import singledispatch

from temporalio import workflow

from retinue.schemas.computations import Adapt, Join, Page
from retinue.schemas.contract import Dispatch
from retinue.schemas.envelope import Envelope, Error, Meta, Status
from retinue.schemas.errors import Failure, clip
from retinue.schemas.fork import Reuse
from retinue.schemas.limits import FOR_EACH_ITEMS, KIB
from retinue.schemas.steps import (
    AgentStep,
    ApprovalStep,
    FailStep,
    ForEachStep,
    HandoffStep,
    Judged,
    ParallelStep,
    PublishStep,
    RepeatStep,
    Step,
    SupervisorStep,
    SwitchStep,
    TeamStep,
    ToolStep,
    visible_ids,
)
from retinue.schemas.value import NONE, Value, as_text
from retinue.teams.expressions.syntax import bare
from retinue.workflows import anchors, roles
from retinue.workflows.agent import take_turn
from retinue.workflows.approvals import seek_approval
from retinue.workflows.assignments import Assignment
from retinue.workflows.fan_out import Branches, fan_out
from retinue.workflows.frames import Branch, Call, FanOut, Frame, Pass, Track
from retinue.workflows.handoff import hand_off
from retinue.workflows.holds import withdraw
from retinue.workflows.notices import tell_of_a_loop
from retinue.workflows.publishing import publish
from retinue.workflows.reviews import MOST_SAMPLES
from retinue.workflows.scope import Rejected, Scope, Stopped
from retinue.workflows.subteams import delegate
from retinue.workflows.supervisor import supervise
from retinue.workflows.tool_calls import ToolCall
from retinue.workflows.values import carried, check_size, data_of, decide, evaluate, joined, page_of

_HELD_RESULT_BYTES = 256 * KIB


async def follow(steps: Sequence[Step], scope: Scope, track: Track) -> Value:
    while track.index < len(steps):
        step = steps[track.index]
        try:
            result = await _run_step(step, _inside(step, scope, track), track)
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
            if track.frame and isinstance(inner := track.frame.progress, Pass):
                track.approval = inner.track.approval or track.approval
            elif track.frame and isinstance(inner, FanOut):
                track.approval = inner.approval or track.approval
            if step.id in scope.definition.kept:
                scope.names[step.id] = result
        track.index, track.frame = track.index + 1, None
    return track.previous


async def result_of_flow(scope: Scope) -> Value:
    team = scope.definition.team
    result = await follow(team.flow, scope, scope.state.track)
    if team.output is None:
        return result
    return await evaluate(scope, team.output, previous=result, args=scope.names["input"])


async def perform(step: Step, scope: Scope, track: Track) -> Value:
    """Run one step that the engine has made up. No expression can read it, so its id may be anything."""
    if track.index == 0:
        result = await _run_step(step, _inside(step, scope, track), track)
        assert result is not None
        track.previous, track.index, track.frame = result, 1, None
    return track.previous


def _inside(step: Step, scope: Scope, track: Track) -> Scope:
    return replace(
        scope,
        step=step.id,
        path=f"{scope.path}/{step.id}".removeprefix("/"),
        agent=step.agent if isinstance(step, AgentStep) else "",
        approval=track.approval or scope.approval,
    )


def _forget(scope: Scope, step_ids: Iterable[str]) -> None:
    """Inside a `repeat`, a step that does not run would otherwise keep its result of the round before."""
    for step_id in step_ids:
        scope.names.pop(step_id, None)


async def _run_step(step: Step, scope: Scope, track: Track) -> Value | None:
    """The step's result, or None if it is skipped."""
    previous = track.previous
    if track.frame is None:
        reviewed = isinstance(step, Judged) and step.review is not None
        await scope.checkpoint(until=lambda: not reviewed or len(scope.state.samples) < MOST_SAMPLES)
    try:
        if track.frame is None:
            if step.when and not await decide(
                scope, "when", step.when, previous=previous, args=_outer_args(scope)
            ):
                scope.record("step_skipped", {"kind": step.kind, "when": bare(step.when)})
                return None
            args = previous
            if step.input is not None:
                args = await evaluate(scope, step.input, previous=previous, args=_outer_args(scope))
            await anchors.store(scope, if_many=True)
            dispatch = (
                await roles.dispatch_for(step, scope, args, previous) if isinstance(step, AgentStep) else None
            )
            track.frame = _begin(step, scope, args, dispatch)
            if (reuse := scope.state.reuse.pop(scope.path, None)) and reuse.subject == step.identity:
                return _reused(step, scope, track.frame, reuse)
        if isinstance(step, AgentStep | ToolStep | ApprovalStep | TeamStep):
            scope.run.working[scope.path] = None
        result = await _handle(
            step, replace(scope, frames=(*scope.frames, track.frame)), track.frame, previous
        )
    except Stopped as stop:
        _end(step, scope, track.frame, "rejected" if isinstance(stop, Rejected) else "cancelled")
        raise
    except Exception as error:
        failure = Failure.of(error)
        _end(step, scope, track.frame, "failed", error=Error.of(failure))
        if failure.code == "loop_limit":
            await tell_of_a_loop(scope, failure.message)
        raise failure from error
    _end(step, scope, track.frame, "success", result)
    return result


def _reused(step: Step, scope: Scope, frame: Frame, reuse: Reuse) -> Value:
    """A fork takes the step's result from its original."""
    state = scope.state
    state.note_use("live")
    scope.names.update(reuse.names)
    scope.learn_from(
        step.id,
        reuse.result,
        is_secret=isinstance(step, ToolStep) and scope.definition.tools[step.tool].sensitive,
    )
    if isinstance(step, ApprovalStep):
        state.manner = state.manner.model_copy(
            update={"acted": [*state.manner.acted, reuse.result.data["hold_id"]]}
        )
    _end(step, scope, frame, "success", reuse.result, reused="edited" if reuse.edited else "reused")
    return reuse.result


def _outer_args(scope: Scope) -> Value:
    """Until a step has its own input, `args` is that of the step around it, or the task's."""
    return scope.frames[-1].args if scope.frames else scope.names["input"]


def _begin(step: Step, scope: Scope, args: Value, dispatch: Dispatch | None = None) -> Frame:
    # Only an agent is sent a message. What a tool is given and returns is in its call's own event.
    sender = {"sender": step.sender} if isinstance(step, AgentStep) and step.sender else {}
    scope.record(
        "step_started",
        {"kind": step.kind} | sender | ({"dispatch": dispatch.id} if dispatch else {}),
        {"input": args.shown} if scope.agent else None,
    )
    return Frame(args=args, dispatch=dispatch, started_at=workflow.now())


def _end(
    step: Step,
    scope: Scope,
    frame: Frame | None,
    status: Status,
    result: Value = NONE,
    error: Error | None = None,
    reused: str = "",
) -> None:
    scope.run.working.pop(scope.path, None)
    withdraw(scope)
    frame = frame or _begin(step, scope, NONE)
    if status == "success" and isinstance(step, AgentStep):
        roles.settle(step, scope, result)
    elif (
        status == "success"
        and isinstance(step, ToolStep | TeamStep | SupervisorStep)
        and scope.state.has_anchors
    ):
        is_data = isinstance(step, ToolStep)
        anchor = anchors.add(scope, "DATA" if is_data else "EVENT", step.subject, result, step.subject)
        if scope.state.talk is not None:
            scope.state.talk.answer = anchor
    meta = Meta.of(frame.spend, (workflow.now() - frame.started_at).total_seconds())
    envelope = Envelope(
        trace_id=scope.state.chain.trace_id, status=status, data=result.shown, error=error, meta=meta
    )
    others = {name: scope.names[name] for name in step.names[1:] if name in scope.names}
    extras = {
        "receiver": step.receiver if isinstance(step, Assignment) else "",
        "stored": [name for name, value in ({step.id: result} | others).items() if value.ref],
        "reused": reused,
    }
    # A fork needs the result of each step that has none inside it. A tool's is in its call's event.
    payload = envelope.model_dump() if scope.agent else None
    if not (
        payload or any(step.bodies()) or status != "success" or (isinstance(step, ToolStep) and not reused)
    ):
        payload = {"data": result.shown, "names": {name: value.shown for name, value in others.items()}}
    facts = {"kind": step.kind, "subject": step.identity} | {key: it for key, it in extras.items() if it}
    scope.record("step_ended", facts | envelope.facts, payload)


@singledispatch
async def _handle(step: Step, scope: Scope, frame: Frame, previous: Value) -> Value:
    raise NotImplementedError(step.kind)


_handle.register(AgentStep, take_turn)
_handle.register(ApprovalStep, seek_approval)
_handle.register(SupervisorStep, supervise)
_handle.register(HandoffStep, hand_off)
_handle.register(TeamStep, delegate)
_handle.register(PublishStep, publish)


@_handle.register
async def _tool(step: ToolStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    call = frame.progress = frame.progress or Call()
    assert isinstance(call, Call)
    spec = scope.definition.tools[step.tool]
    if frame.args.ref is None:
        arguments = Value.of(spec.arguments_from(frame.args.data))
    else:
        arguments = await scope.compute(Adapt(value=frame.args, spec=spec), Value)
    return (await ToolCall(scope, call, spec, arguments).make()).result


@_handle.register
async def _parallel(step: ParallelStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    fan = frame.progress = frame.progress or FanOut(tolerate=step.tolerate)
    assert isinstance(fan, FanOut)

    async def open_branch(_index: int) -> Branch:
        return Branch(track=Track(previous=frame.args))

    async def run_branch(inner: Scope, index: int, branch: Branch) -> None:
        await follow(step.parallel[index], inner, branch.track)
        fan.approval = branch.track.approval or fan.approval

    def failed_step(index: int, branch: Branch) -> str:
        return step.parallel[index][branch.track.index].id

    count = len(step.parallel)
    await fan_out(scope, fan, Branches(count, count, open_branch, run_branch, failed_step))
    fields = {member: scope.names.get(member, NONE) for member in step.members}
    if step.tolerate:
        fields["failures"] = await carried(scope, fan.failures)
    return await joined(scope, Join(fields=fields))


@_handle.register
async def _for_each(step: ForEachStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    if frame.progress is None:
        frame.progress = FanOut(
            tolerate=step.tolerate,
            items=await evaluate(scope, step.for_each, args=frame.args, previous=previous),
        )
    fan = frame.progress
    assert isinstance(fan, FanOut)
    page = await page_of(scope, fan.items, fan.started)
    count = _count_of(step, page)

    async def open_branch(index: int) -> Branch:
        if fan.held_bytes > _HELD_RESULT_BYTES:
            await _spill(scope, fan)
        if not page.items:
            page.items.extend((await page_of(scope, fan.items, index)).items)
        item = page.items.pop(0)
        return Branch(track=Track(previous=item), names={"item": item})

    async def run_branch(inner: Scope, index: int, branch: Branch) -> None:
        result = NONE
        try:
            own = replace(inner.at(index), names=inner.names.new_child(branch.names))
            result = await follow(step.do, own, branch.track)
        finally:
            fan.results[str(index)] = result
            fan.held_bytes += result.carried_bytes
            fan.total_bytes += result.size_bytes

    def failed_item(index: int, _branch: Branch) -> str:
        return f"{step.id}[{index}]"

    await fan_out(scope, fan, Branches(count, step.concurrency, open_branch, run_branch, failed_item))
    return await joined(scope, Join(mappings=fan.spilled, fields=fan.results, as_list=True))


def _count_of(step: ForEachStep, page: Page) -> int:
    if page.total is None:
        raise Failure("expression_error", f"`for_each: {bare(as_text(step.for_each))}` does not give a list")
    if page.total > FOR_EACH_ITEMS:
        raise Failure(
            "too_large", f"`{step.id}` has {page.total:,} items, and the limit is {FOR_EACH_ITEMS:,}"
        )
    return page.total


async def _spill(scope: Scope, fan: FanOut) -> None:
    check_size(fan.total_bytes)
    # Branches go on adding results while these are being stored.
    taken = dict(fan.results)
    fan.spilled.append(await joined(scope, Join(fields=taken)))
    for key, value in taken.items():
        del fan.results[key]
        fan.held_bytes -= value.carried_bytes


@_handle.register
async def _switch(step: SwitchStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    if frame.progress is None:
        taken = None
        for number, case in enumerate(step.switch):
            if case.when is None or await decide(
                scope, "switch", case.when, args=frame.args, previous=previous
            ):
                taken, frame.progress = case, Pass(number=number, track=Track(previous=frame.args))
                break
        _forget(
            scope, visible_ids([inner for case in step.switch if case is not taken for inner in case.steps])
        )
    if not isinstance(frame.progress, Pass):
        return previous
    return await follow(step.switch[frame.progress.number].steps, scope, frame.progress.track)


@_handle.register
async def _repeat(step: RepeatStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    if frame.progress is None:
        _forget(scope, visible_ids(step.repeat))
        frame.progress = Pass(number=0, track=Track(previous=frame.args))
    assert isinstance(frame.progress, Pass)
    while True:
        number = frame.progress.number
        result = await follow(step.repeat, scope.at(number), frame.progress.track)
        if await decide(scope, "until", step.until, args=frame.args, previous=result):
            return result
        if number + 1 >= step.max:
            raise Failure(
                "loop_limit", f"`{bare(step.until)}` did not hold after {step.max} rounds of `{step.id}`"
            )
        frame.progress = Pass(number=number + 1, track=Track(previous=result))


@_handle.register
async def _fail(step: FailStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    text = await evaluate(scope, step.fail, args=frame.args, previous=previous)
    raise Failure("flow_failed", clip(as_text(await data_of(scope, text, "the text of `fail`")), 4000))

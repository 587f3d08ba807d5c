"""How a task uses the bus: the `publish` step sends a message, and `cancel_on` reacts to one."""

from datetime import timedelta

from temporalio import workflow

from retinue.schemas.bus import BROADCAST_TYPE, BUS_QUEUE, Header, Message, Receipt, broadcast_id, matches
from retinue.schemas.errors import Failure, clip
from retinue.schemas.limits import HOPS, NESTING_LEVELS, TASK_INPUT_BYTES, in_units
from retinue.schemas.signal import Signal
from retinue.schemas.team_file.steps import PublishStep
from retinue.schemas.values.value import Value, as_text, digest, encode
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import describe_input
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.shared.bus import BroadcastInput, delivery_facts
from retinue.workflows.state.frames import Call, Frame
from retinue.workflows.state.scope import Scope, Stopped, load_of
from retinue.workflows.state.values import evaluate, load_data
from retinue.workflows.steps.waiting import evaluate_key


async def publish(step: PublishStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    chain, cause, mode = scope.state.chain, scope.state.header, scope.state.mode
    if step.identity in mode.acted and frame.progress is None and not mode.is_dry:
        if scope.hold is None:
            headline = f"May this fork publish on `{step.publish}`, as `{mode.fork_of}` has done already?"
            holds.open_hold(scope, "approval", headline, {"The message": describe_input(scope, frame.args)})
        frame.progress = Call(hold_id=(await holds.await_decision(scope)).hold_id)
    trail = [*cause.trail, cause.topic] if cause else []
    if len(trail) >= HOPS:
        way = " → ".join([*trail, step.publish])
        raise Failure(
            "loop_limit", f"messages have set one another off {HOPS} times, which is the limit: {way}"
        )
    if frame.args.size_bytes > TASK_INPUT_BYTES:
        limit = in_units(TASK_INPUT_BYTES)
        raise Failure(
            "too_large", f"the message is {in_units(frame.args.size_bytes)}, and the limit is {limit}"
        )
    payload = await load_data(scope, frame.args, "the message")
    encode(payload, NESTING_LEVELS)
    context = await evaluate(scope, step.context[:100], args=frame.args, previous=previous)
    if (key := await evaluate_key(scope, step.key, frame, previous)) is not None:
        Signal(name=step.publish, data=payload).within_limits()
    header = Header(
        # From the step's position, so that not even a reset sends it twice.
        id=digest(chain.task_id, scope.path)[:24],
        topic=step.publish,
        sender=chain.team,
        kind=step.message_kind,
        context=[clip(as_text(it), 1000) for it in await load_data(scope, context, "`context`")],
        deadline=workflow.now() + timedelta(seconds=step.deadline) if step.deadline else None,
        trace_id=chain.trace_id,
        trail=trail,
        attempt=trail.count(step.publish) + 1,
    )
    broadcast = BroadcastInput(
        message=Message(header=header, tenant=chain.tenant, payload=payload, key=key),
        chain=chain.beside(header.id),
        step=scope.step,
        path=scope.path,
    )
    await scope.checkpoint(load_of(broadcast, "the message"))
    if not mode.is_dry:
        await scope.run.scheduler.spawn(
            BROADCAST_TYPE, broadcast, broadcast_id(header.id, chain.tenant), BUS_QUEUE
        )
    return Value.of({"id": header.id, "topic": header.topic})


async def apply_cancel_on(scope: Scope, message: Message) -> None:
    """Stop the task if its `cancel_on` says so. A message ends only tasks that began before it."""
    state, header = scope.state, message.header
    assert message.sent_at is not None
    is_own = header.trace_id == state.chain.trace_id
    if is_own or message.tenant != state.chain.tenant or message.sent_at < state.created_at:
        return
    await wait_until(lambda: "input" in state.names)
    for rule in scope.definition.team.cancel_on:
        try:
            applies = matches(rule.topic, header.topic) and (
                rule.when is None or await evaluate(scope, rule.when, message=Value.of(message.payload))
            )
        except (Failure, Stopped):
            continue
        if applies and state.outcome is None and scope.run.halt is None:
            receipt = Receipt(
                receiver=state.chain.team, outcome="cancelled", receiver_trace_id=state.chain.trace_id
            )
            scope.record("delivery", delivery_facts(header, receipt))
            scope.warn(f"the message `{header.id}` on `{header.topic}` cancelled it")
            scope.run.halt = Stopped()

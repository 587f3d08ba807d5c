"""Runs one task at a time for each value of `exclusive`. The team's coordinator keeps the queues."""

from temporalio import workflow

from retinue.schemas.errors import Failure, clip
from retinue.schemas.ledger.facts import Waiting
from retinue.schemas.payloads.coordination import Queue
from retinue.schemas.values.value import as_text, canonical, digest
from retinue.workflows.policy.retry import next_poll_time
from retinue.workflows.runtime.waiting import nudge
from retinue.workflows.state.parts import QueuePlace
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import evaluate

_LONGEST_POLL_SECONDS = 60


async def await_turn(scope: Scope, expression: str) -> None:
    state = scope.state
    if state.place is None:
        value = (await evaluate(scope, expression)).shown
        text = value if isinstance(value, str) else canonical(value).decode()
        state.place = QueuePlace(key=digest(text)[:24], value=clip(as_text(value), 200))
    while not state.place.is_first:
        await scope.checkpoint()
        await _ask_and_wait(scope, state.place)


async def _ask_and_wait(scope: Scope, place: QueuePlace) -> None:
    run, nudges, own_id = scope.run, scope.run.nudges, workflow.info().workflow_id
    request = Queue(key=place.key, workflow_id=own_id)
    first = (await scope.ask_coordinator(request, f"queue for `{place.value}`")).first
    if first is None:
        raise Failure("too_large", "too many of the team's tasks are queueing for `exclusive`")
    place.is_first = first == own_id
    if place.is_first:
        return
    if first != place.behind:
        place.behind = first
        facts = Waiting(why=f"the task `{first}` has the same `exclusive` value", behind=first)
        scope.record("waiting", facts, {"value": place.value})
    # A task that is terminated nudges nobody.
    now, jitter = workflow.now(), workflow.random().random()
    moment = next_poll_time(scope.state.started_at, now, _LONGEST_POLL_SECONDS, jitter)
    run.working[waiting := f"queued behind {first}"] = None
    await scope.wait(lambda: run.nudges > nudges, until=moment, why=waiting)
    del run.working[waiting]


async def leave(scope: Scope) -> None:
    if (place := scope.state.place) is None:
        return
    request = Queue(key=place.key, workflow_id=workflow.info().workflow_id, leave=True)
    first = (await scope.ask_coordinator(request, f"leave the queue for `{place.value}`")).first
    if first is not None and place.is_first:
        await nudge(first)

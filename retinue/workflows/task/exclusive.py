"""Runs one task at a time for each value of `exclusive`. The team's coordinator keeps the queues."""

from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import FailureError

from retinue.schemas.errors import Failure, clip
from retinue.schemas.payloads.coordination import Queue
from retinue.schemas.value import as_text, canonical, digest
from retinue.workflows.policy.retry import next_poll_time
from retinue.workflows.state.parts import QueuePlace
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import evaluate

_LONGEST_LOOK_SECONDS = 60


async def await_turn(scope: Scope, expression: str) -> None:
    state, run, own_id = scope.state, scope.run, workflow.info().workflow_id
    if state.place is None:
        value = (await evaluate(scope, expression)).shown
        text = value if isinstance(value, str) else canonical(value).decode()
        state.place = QueuePlace(key=digest(text)[:24], value=clip(as_text(value), 200))
    place = state.place
    while not place.is_first:
        await scope.checkpoint()
        run.nudged = False
        request = Queue(key=place.key, workflow_id=own_id)
        first = (await scope.ask_coordinator(request, f"queue for `{place.value}`")).first
        if first is None:
            raise Failure("too_large", "too many of the team's tasks are queueing for `exclusive`")
        place.is_first = first == own_id
        if not place.is_first:
            if first != place.behind:
                place.behind = first
                scope.record(
                    "waiting",
                    {"why": f"the task `{first}` has the same `exclusive` value", "behind": first},
                    {"value": place.value},
                )
            # A task that is terminated nudges nobody.
            moment = next_poll_time(
                state.started_at, workflow.now(), _LONGEST_LOOK_SECONDS, workflow.random().random()
            )
            run.working[waiting := f"queued behind {first}"] = None
            await scope.wait(lambda: run.nudged, until=moment, why=waiting)
            del run.working[waiting]


async def leave(scope: Scope) -> None:
    if (place := scope.state.place) is None:
        return
    request = Queue(key=place.key, workflow_id=workflow.info().workflow_id, leave=True)
    first = (await scope.ask_coordinator(request, f"leave the queue for `{place.value}`")).first
    if first is not None and place.is_first:
        with suppress(FailureError):
            await workflow.get_external_workflow_handle(first).signal("nudge")

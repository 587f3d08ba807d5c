"""Talks to the worker that has a function's session, and starts the function again when that is lost."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ActivityError, CancelledError, TimeoutType
from temporalio.exceptions import TimeoutError as ActivityTimeout

from retinue.schemas.envelope import Error
from retinue.schemas.limits import KIB
from retinue.schemas.payloads.functions import (
    SESSION_SECONDS,
    Advance,
    Advanced,
    CloseSession,
    Start,
    StoreOutcomes,
)
from retinue.schemas.team_file.steps import RunStep
from retinue.schemas.values.value import Value, digest
from retinue.workflows.agent.grants import tool_offers
from retinue.workflows.budget.leases import give_back
from retinue.workflows.context import history
from retinue.workflows.policy.retry import LOST_ATTEMPTS, next_poll_time
from retinue.workflows.runtime.scheduler import ONCE
from retinue.workflows.state.frames import FunctionProgress
from retinue.workflows.state.scope import OUTAGE_SECONDS, Scope, load_of

_PAGE_BYTES = 256 * KIB
# Nothing tells the workflow that a session's worker has gone, except that its queue is not polled.
_PICKUP_SECONDS = 5


async def advance(step: RunStep, scope: Scope, progress: FunctionProgress) -> Advanced | None:
    """Let the function run on. Returns None if it has not run, or has lost its worker."""
    await _store_outcomes(scope, progress)
    await scope.sleep_until(progress.not_before, f"{scope.path}: waiting for a worker that has {step.run}")
    if progress.session and not _may_be_kept(progress):
        _forget_session(scope, progress, "it had waited too long to be kept")
    # An outcome may come in at any `await`, so the request is built anew after the last.
    await scope.checkpoint(load_of(_request_for(step, scope, progress), f"the calls of `{step.id}`"))
    if progress.carried_bytes > 2 * _PAGE_BYTES:
        return None
    request, sent = _request_for(step, scope, progress), progress.count
    progress.session, progress.number, progress.has_news = request.session, request.number, False
    _clear_nudge(scope, progress)
    try:
        advanced = await scope.run.scheduler.execute(
            request,
            Advanced,
            seconds=OUTAGE_SECONDS,
            summary=f"{scope.path}: {'run' if request.start else 'resume'} {step.run}",
            retry=ONCE,
            urgent=scope.is_urgent,
            cancel_when=lambda: scope.stopped or progress.is_over,
            queue=progress.queue or None,
            pickup_seconds=_PICKUP_SECONDS if progress.queue else None,
        )
    except ActivityError as error:
        _note_loss(scope, progress, error)
        return None
    if advanced.absence is not None:
        await _note_absence(step, scope, progress, advanced)
        return None
    progress.queue, progress.sent, progress.advanced_at = advanced.queue, sent, workflow.now()
    progress.has_news |= advanced.has_more
    progress.missing_since = None
    if advanced.calls:
        progress.losses = 0
    if advanced.result is not None or advanced.error is not None:
        _clear_nudge(scope, progress)
        progress.forget_session()
    return advanced


async def close(scope: Scope, progress: FunctionProgress) -> None:
    """Cancel a function that still waits, so that it can clean up now and not when its session expires."""
    _clear_nudge(scope, progress)
    if progress.queue and _may_be_kept(progress):
        with suppress(ActivityError):
            await scope.run.scheduler.execute(
                CloseSession(session=progress.session),
                type(None),
                seconds=_PICKUP_SECONDS,
                summary=f"{scope.path}: cancel the function",
                retry=ONCE,
                queue=progress.queue,
                pickup_seconds=1,
            )
    progress.forget_session()


def take_nudge(task: Scope, session: str) -> None:
    """A function has made a call, or has ended, while the workflow was busy with its earlier calls."""
    if session not in task.state.nudged_sessions:
        task.state.nudged_sessions.append(session)


def _clear_nudge(scope: Scope, progress: FunctionProgress) -> None:
    if progress.session in scope.state.nudged_sessions:
        scope.state.nudged_sessions.remove(progress.session)


def _request_for(step: RunStep, scope: Scope, progress: FunctionProgress) -> Advance:
    stored = progress.count - len(progress.outcomes)
    chain = scope.state.chain
    return Advance(
        session=progress.session or digest(chain.chain_id, scope.path, progress.number)[:24],
        number=progress.number + 1,
        start=None if progress.session else _start_of(step, scope, progress),
        pages=[page for end, page in progress.pages if end > progress.sent],
        outcomes=progress.outcomes[max(progress.sent - stored, 0) :],
        open=list(progress.open),
        idle_timeout=step.idle_timeout,
    )


def _start_of(step: RunStep, scope: Scope, progress: FunctionProgress) -> Start:
    state, role = scope.state, scope.definition.agents[step.id]
    offers = tool_offers(scope.definition, role)
    return Start(
        function=step.run,
        input=scope.args,
        trace_id=state.chain.trace_id,
        tenant=state.chain.tenant,
        private=state.private,
        model=next((model.name for model in scope.definition.models[step.id]), None),
        tools={grant.tool: offer for grant, offer in zip(role.tools, offers, strict=True)},
        history=history.chat_of(scope),
        stale=progress.stale,
    )


async def _store_outcomes(scope: Scope, progress: FunctionProgress) -> None:
    while progress.carried_bytes > _PAGE_BYTES:
        oldest = progress.oldest(_PAGE_BYTES)
        page = await scope.compute(StoreOutcomes(outcomes=oldest), Value, "store the outcomes of calls")
        progress.note_stored(len(oldest), page)


def _may_be_kept(progress: FunctionProgress) -> bool:
    last = progress.advanced_at
    return last is not None and workflow.now() - last < timedelta(seconds=SESSION_SECONDS)


def _note_loss(scope: Scope, progress: FunctionProgress, error: ActivityError) -> None:
    cause = error.cause
    if isinstance(cause, CancelledError):
        progress.forget_session()
        return
    was_running = not (isinstance(cause, ActivityTimeout) and cause.type == TimeoutType.SCHEDULE_TO_START)
    progress.losses += was_running
    if progress.losses >= LOST_ATTEMPTS:
        message = (
            f"it lost its worker {progress.losses} times without making a new call, and may be the cause"
        )
        progress.error = Error(code="function_error", message=message)
        progress.forget_session()
    else:
        _forget_session(scope, progress, "its worker stopped answering")


async def _note_absence(step: RunStep, scope: Scope, progress: FunctionProgress, advanced: Advanced) -> None:
    if advanced.absence == "session":
        _forget_session(scope, progress, "its worker no longer had it")
        return
    progress.forget_session()
    now = workflow.now()
    is_first, progress.missing_since = progress.missing_since is None, progress.missing_since or now
    progress.not_before = next_poll_time(progress.missing_since, now, 30, workflow.random().random())
    # Nothing stops `finally`, so its wait needs an end of its own.
    if scope.state.outcome is not None and now - progress.missing_since > timedelta(minutes=10):
        progress.error = Error(code="function_error", message="no worker has it")
    if is_first:
        scope.record_wait("worker", f"`{step.id}` needs a worker that has `{step.run}`")
        await give_back(scope)


def _forget_session(scope: Scope, progress: FunctionProgress, why: str) -> None:
    _clear_nudge(scope, progress)
    progress.forget_session()
    scope.attribute("transient", "retry", f"the function runs again from the top, since {why}")

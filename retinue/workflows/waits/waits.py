"""Waits for a signal or for a time.

A wait is in the task's state, so a coroutine that is rebuilt after continue-as-new goes on with the same one.
"""

from contextlib import suppress
from datetime import datetime, timedelta

from temporalio import workflow
from temporalio.exceptions import FailureError

from retinue.schemas.errors import Failure
from retinue.schemas.ledger.facts import Waiting
from retinue.schemas.payloads.mailbox import ChangeMailbox, Waiter, mailbox_id
from retinue.schemas.signal import WAITS_MEMO, Signal, Wait
from retinue.schemas.values.value import Value, digest
from retinue.workflows.shared.mailbox import change_mailbox
from retinue.workflows.state.scope import Scope, Stopped
from retinue.workflows.waits import signals

_MOST_LISTED = 20


def begin_wait(scope: Scope, until: datetime | None, signal: str = "", key: str | None = None) -> None:
    state = scope.state
    state.waits_begun += 1
    wait = state.waits[scope.path] = Wait(
        wait_id=digest(state.chain.task_id, scope.path, state.waits_begun)[:16],
        step=scope.path,
        signal=signal,
        key=key,
        since=workflow.now(),
        until=until,
    )
    scope.record("waiting", Waiting(why=f"for {wait}", wait_id=wait.wait_id))
    update_memo(scope)


def in_seconds(seconds: float | None) -> datetime | None:
    return None if seconds is None else workflow.now() + timedelta(seconds=seconds)


async def finish_wait(scope: Scope) -> Value | None:
    """Wait as the step's wait says. Returns the signal's data, or None if the time has come first."""
    wait, data, ending = scope.state.waits[scope.path], None, "stopped"
    # The early signals that the mailbox has handed over.
    collected: list[str] = []
    uses_the_bus = wait.key is not None and not scope.state.mode.trial
    try:
        await _wait(scope, wait, collected, uses_the_bus=uses_the_bus)
        if uses_the_bus:
            change = ChangeMailbox(
                mailbox=_mailbox_of(scope, wait), waiters={wait.wait_id: None}, kept=dict.fromkeys(collected)
            )
            await change_mailbox(scope.run.scheduler, change, f"{scope.path}: stop listening to the bus")
        if _is_stopped(scope, wait):
            raise Stopped
        if pending := signals.pending_for(scope.run, wait):
            data = signals.take(scope, pending)
        ending = "time" if data is None else "signal"
    except (Failure, Stopped):
        _end(scope, wait, ending)
        raise
    _end(scope, wait, ending)
    return data


def update_memo(scope: Scope) -> None:
    listed = [
        wait.model_copy(update={"key": wait.key and scope.masked(wait.key)})
        for wait in scope.run.open_waits[:_MOST_LISTED]
    ]
    shown = [wait["wait_id"] for wait in workflow.memo_value(WAITS_MEMO, None) or ()]
    if [wait.wait_id for wait in listed] != shown:
        workflow.upsert_memo({WAITS_MEMO: listed or None})


async def _wait(scope: Scope, wait: Wait, collected: list[str], *, uses_the_bus: bool) -> None:
    """A trial waits for nothing."""
    run, chain, listening_in = scope.run, scope.state.chain, ""

    def is_over() -> bool:
        return _is_stopped(scope, wait) or signals.pending_for(run, wait) is not None

    def must_listen() -> bool:
        # The run before a reset may have left the mailbox.
        return uses_the_bus and listening_in != chain.chain_id

    while not scope.state.mode.trial:
        if must_listen():
            listening_in = chain.chain_id
            collected += await _listen(scope, wait)
        if is_over() or (wait.until is not None and workflow.now() >= wait.until):
            break
        why = f"{scope.path}: waiting for {scope.masked(str(wait))}"
        await scope.wait(lambda: is_over() or must_listen(), until=wait.until, why=why)
    # Another step may wait for the same signal, and must not take this one while the mailbox is being left.
    if pending := signals.pending_for(run, wait):
        scope.state.signals[scope.state.signals.index(pending)] = pending.model_copy(
            update={"for_wait": wait.wait_id}
        )


async def _listen(scope: Scope, wait: Wait) -> list[str]:
    """Have the bus send on the messages with the wait's key, and accept those that came early."""
    chain, definition = scope.state.chain, scope.definition
    waiter = Waiter(
        trace_id=chain.trace_id,
        team=scope.state.top_team,
        schemas=definition.signal_schemas.get(wait.signal, []),
        has_secrets=definition.has_secrets,
    )
    change = ChangeMailbox(mailbox=_mailbox_of(scope, wait), waiters={wait.wait_id: waiter})
    mail = await change_mailbox(scope.run.scheduler, change, f"{scope.path}: listen to the bus")
    if mail.refusal:
        raise Failure("too_large", mail.refusal)
    for kept in mail.kept.values():
        await _hand_to_the_top_task(scope, kept.signal)
    return list(mail.kept)


async def _hand_to_the_top_task(scope: Scope, signal: Signal) -> None:
    """Only that task knows which signals have come before, and which steps wait in all its sub-teams."""
    if scope.state.parent is None:
        signals.accept_or_warn(scope, signal)
        return
    with scope.run.scheduler.counting(), suppress(FailureError):
        await workflow.get_external_workflow_handle(scope.state.chain.trace_id).signal("signal", signal)


def _is_stopped(scope: Scope, wait: Wait) -> bool:
    """Nothing stops `finally`, so a cancel or the deadline has to end a wait there that has no end of its own."""
    return scope.stopped or (wait.until is None and scope.run.halt is not None)


def _mailbox_of(scope: Scope, wait: Wait) -> str:
    assert wait.key is not None
    return mailbox_id(scope.state.chain.tenant, wait.signal, wait.key)


def _end(scope: Scope, wait: Wait, ending: str) -> None:
    del scope.state.waits[scope.path]
    scope.record("wait_ended", {"wait_id": wait.wait_id, "ending": ending})
    update_memo(scope)

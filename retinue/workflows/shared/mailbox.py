"""Brings a message that has a key to the tasks that wait for that key, whichever of the two comes first."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import FailureError

from retinue.schemas.bus import Message, Receipt
from retinue.schemas.limits import MIB, in_units
from retinue.schemas.payloads.mailbox import MAILBOX_TYPE, ChangeMailbox, Kept, Mail, Waiter, mailbox_id
from retinue.schemas.secrets import Secrets
from retinue.schemas.signal import Signal
from retinue.teams.validation import signal_refusal
from retinue.workflows.runtime.scheduler import Scheduler
from retinue.workflows.runtime.waiting import wait_until

_KEPT_FOR = timedelta(days=7)
_MAIL_BYTES = MIB
_CHANGES_PER_RUN = 50


@workflow.defn(name=MAILBOX_TYPE, sandboxed=False)
class Mailbox:
    """Has the waiters and the early messages of one tenant, topic and key. It ends when it has neither."""

    @workflow.init
    def __init__(self, mail: Mail) -> None:
        self._mail = mail
        self._changes = 0

    @workflow.run
    async def run(self, mail: Mail) -> None:
        while self._changes < _CHANGES_PER_RUN:
            seen, now = self._changes, workflow.now()
            self._mail.kept = {id: kept for id, kept in self._mail.kept.items() if kept.until > now}
            if not (self._mail.kept or self._mail.waiters):
                return
            expiry = min((kept.until - now for kept in self._mail.kept.values()), default=None)
            with suppress(TimeoutError):
                await wait_until(lambda: self._changes > seen, timeout=expiry)  # noqa: B023
        workflow.continue_as_new(self._mail)

    @workflow.update
    def change(self, change: ChangeMailbox) -> Mail:
        self._changes += 1
        changed = Mail(
            waiters={id: it for id, it in (self._mail.waiters | change.waiters).items() if it},
            kept={id: it for id, it in (self._mail.kept | change.kept).items() if it},
        )
        if len(changed.model_dump_json().encode()) > _MAIL_BYTES:
            limit = in_units(_MAIL_BYTES)
            return Mail(refusal=f"the waiting tasks and early messages of this key come to over {limit}")
        self._mail = changed
        if (waiter := next(filter(None, change.waiters.values()), None)) is None:
            return Mail(waiters=changed.waiters if any(change.kept.values()) else {})
        claimed = {
            id: kept.model_copy(update={"claimed_by": waiter.trace_id})
            for id, kept in changed.kept.items()
            if kept.claimed_by in ("", waiter.trace_id)
        }
        changed.kept |= claimed
        return Mail(kept=claimed)


async def change_mailbox(scheduler: Scheduler, change: ChangeMailbox, summary: str) -> Mail:
    return await scheduler.execute(change, Mail, seconds=30, summary=summary)


async def deliver_by_key(scheduler: Scheduler, message: Message, secrets: Secrets) -> list[Receipt]:
    """Signal each task that waits for the message's key. If there is none, the mailbox keeps the message."""
    header = message.header
    assert message.key is not None
    signal = Signal(
        name=header.topic, data=message.payload, id=header.id, key=message.key, secrets=secrets or None
    )
    mailbox, until = mailbox_id(message.tenant, header.topic, message.key), header.deadline
    kept = Kept(signal=signal, until=until or workflow.now() + _KEPT_FOR)
    # It is kept first, so that a task which begins to wait just now finds it.
    mail = await change_mailbox(
        scheduler, ChangeMailbox(mailbox=mailbox, kept={signal.identity: kept}), "who waits for its key"
    )
    if mail.refusal:
        return [Receipt(outcome="refused", detail=mail.refusal, has_secrets=True)]
    by_task = {waiter.trace_id: waiter for waiter in mail.waiters.values()}
    receipts = {id: await _signal(waiter, signal) for id, waiter in by_task.items()}
    ended = [id for id, waiter in mail.waiters.items() if receipts[waiter.trace_id] is None]
    reached = [receipt for receipt in receipts.values() if receipt]
    if ended or reached:
        settled = dict.fromkeys([signal.identity] if reached else [])
        tidying = ChangeMailbox(mailbox=mailbox, waiters=dict.fromkeys(ended), kept=settled)
        await change_mailbox(scheduler, tidying, "clear the mailbox")
    # Nobody knows yet whether the team that will take it has secrets in it.
    detail = f"until {kept.until:%Y-%m-%d %H:%M:%S} UTC"
    return reached or [Receipt(outcome="kept", detail=detail, has_secrets=True)]


async def _signal(waiter: Waiter, signal: Signal) -> Receipt | None:
    """None if the task has ended."""
    receipt = Receipt(
        receiver=waiter.team,
        outcome="delivered",
        receiver_trace_id=waiter.trace_id,
        has_secrets=waiter.has_secrets,
    )
    if reason := signal_refusal(signal.name, signal.data, waiter.schemas, quotes=not waiter.has_secrets):
        return receipt.model_copy(update={"outcome": "refused", "detail": reason})
    with suppress(FailureError):
        await workflow.get_external_workflow_handle(waiter.trace_id).signal("signal", signal)
        return receipt
    return None

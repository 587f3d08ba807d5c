"""Sends notices to people. Each is a workflow of its own, which may outlive its task and never blocks it."""

from datetime import timedelta
from typing import Any, Literal

from temporalio import workflow
from temporalio.exceptions import ActivityError

from retinue.schemas.base import Frozen
from retinue.schemas.ledger.facts import Notified
from retinue.schemas.notice import NOTICE_TYPE, Channel, Notice
from retinue.schemas.payloads.calls import Fault, Notify, Sent
from retinue.workflows.runtime.chain import Chain
from retinue.workflows.runtime.event_outbox import EventOutbox
from retinue.workflows.runtime.scheduler import ONCE, Scheduler
from retinue.workflows.state.scope import Scope, load_of

_ATTEMPTS = 12
_LOOPS_TOLD = 5
_LONGEST_BACKOFF_SECONDS = 900
_LONGEST_QUEUE = timedelta(hours=24)


class NoticeInput(Frozen):
    request: Notify
    chain: Chain
    """A separate event chain, under the task's id."""
    step: str
    path: str


@workflow.defn(name=NOTICE_TYPE, sandboxed=False)
class NoticeSender:
    @workflow.run
    async def run(self, notice_input: NoticeInput) -> None:
        scheduler, notice = Scheduler(urgent=False), notice_input.request.notice
        chain = notice_input.chain.model_copy(update={"chain_id": workflow.info().original_execution_run_id})
        for attempt in range(1, _ATTEMPTS + 1):
            sent = await _send(scheduler, notice_input.request)
            fault = sent.fault
            again = fault is not None and fault.kind != "permanent" and attempt < _ATTEMPTS and not sent.busy
            facts: Notified = {
                "notice_id": notice.notice_id,
                "topic": notice.topic,
                "hold_id": notice.hold.hold_id if notice.hold else "",
                "service": sent.service,
                "attempt": attempt,
                "outcome": "retrying" if again else _outcome_of(sent),
                "error": fault.message if fault else None,
                "last": not again,
            }
            chain.append("notice", workflow.now(), facts, step=notice_input.step, path=notice_input.path)
            await EventOutbox(chain, scheduler).flush()
            if not (again and fault):
                return
            backoff = min(2 ** (attempt - 1), _LONGEST_BACKOFF_SECONDS)
            await workflow.sleep(max(backoff, fault.retry_after or 0), summary="waiting to retry")


def _outcome_of(sent: Sent) -> Literal["failed", "withheld", "sent"]:
    return "failed" if sent.fault else "withheld" if sent.withheld else "sent"


async def _send(scheduler: Scheduler, request: Notify) -> Sent:
    """Make one attempt to send a notice. Waiting for the rate limit or the list of tokens is not one."""
    queued_at = workflow.now()
    while True:
        try:
            sent = await scheduler.execute(request, Sent, seconds=120, retry=ONCE, cancel_when=lambda: False)
        except ActivityError:
            return Sent(
                service="", fault=Fault(kind="lost", message="its worker was lost", may_have_acted=True)
            )
        if not sent.busy:
            return sent
        if (waited := workflow.now() - queued_at) > _LONGEST_QUEUE:
            fault = Fault(kind="timeout", message="the rate limit left no room for it", may_have_acted=False)
            return sent.model_copy(update={"fault": sent.fault or fault})
        await workflow.sleep(waited / 4 + timedelta(seconds=workflow.random().random() + 1))


async def notify_of_loop(scope: Scope, message: str) -> None:
    """Notify people that a loop was stopped.

    Each loop is reported once, however many steps it ends, and even if something then takes the work over.
    """
    told, chain = scope.state.loops_told, scope.state.chain
    if message not in told and len(told) < _LOOPS_TOLD:
        scope.state.note_loop_told(message)
        title, body = f"{chain.team} was stopped in a loop", f"Task {chain.trace_id}: {message}"
        await notify(scope, topic="loop_limit", title=title, body=body)


async def notify(scope: Scope, channels: list[Channel] | None = None, **content: Any) -> None:
    """Send a notice, by default to the team's `holds.notify`. `content` holds the fields of the `Notice`."""
    scheduler = scope.run.scheduler
    if scope.state.mode.trial:
        return
    # A hold's summary is masked already, and keeps its layout.
    content |= {} if "hold" in content else {"body": scope.masked(content["body"])}
    for channel in (scope.definition.team.holds.notify or []) if channels is None else channels:
        notice_id = workflow.uuid4().hex
        argument = notice_input(scope, channel, notice_id, **content)
        await scheduler.make_room(load_of(argument.request, "a notice"))
        await scheduler.spawn(NOTICE_TYPE, argument, f"retinue-notice-{notice_id}")


def notice_input(scope: Scope, channel: Channel, notice_id: str, **content: Any) -> NoticeInput:
    chain = scope.state.chain
    notice = Notice(
        notice_id=notice_id, **chain.model_dump(include={"trace_id", "team", "tenant"}), **content
    )
    request = Notify(channel=channel, notice=notice)
    return NoticeInput(request=request, chain=chain.beside(notice_id), step=scope.step, path=scope.path)

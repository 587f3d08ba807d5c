"""The bus's two workflows: `Broadcast` sends one message, and `Routes` keeps the table."""

from typing import cast

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from retinue.schemas.base import Frozen
from retinue.schemas.bus import (
    BROADCAST_TYPE,
    ROUTES_MEMO,
    ROUTES_TYPE,
    Header,
    Message,
    Receipt,
    RouteChange,
    RouteTable,
)
from retinue.schemas.envelope import WORKFLOW_TYPE, TaskRequest
from retinue.schemas.ledger.facts import Delivered
from retinue.schemas.limits import KIB, in_units
from retinue.schemas.payloads.calls import Address, SignalRunning
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.definition import task_queue
from retinue.schemas.values.value import canonical
from retinue.workflows.runtime.chain import Chain
from retinue.workflows.runtime.event_outbox import EventOutbox
from retinue.workflows.runtime.scheduler import Scheduler
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.shared.mailbox import deliver_by_key

_TABLE_BYTES = 512 * KIB
# Each change writes the whole table into the history.
_CHANGES_PER_RUN = 20


class BroadcastInput(Frozen):
    message: Message
    chain: Chain
    """A separate event chain, under the id of the task that published the message."""
    step: str = ""
    path: str = ""


@workflow.defn(name=BROADCAST_TYPE, sandboxed=False)
class Broadcast:
    """Delivers one message to its subscribers.

    Its workflow id comes from the message's id, and a subscriber's from its team and the message's id.
    Temporal refuses a duplicate id, so each starts once.
    """

    @workflow.run
    async def run(self, broadcast: BroadcastInput) -> list[Receipt]:
        info, scheduler = workflow.info(), Scheduler(urgent=False)
        chain = broadcast.chain.model_copy(update={"chain_id": info.original_execution_run_id})
        message = broadcast.message.model_copy(update={"sent_at": info.workflow_start_time})
        header, size_bytes = message.header, len(canonical([message.payload, chain.secrets.values]))
        receipts = await scheduler.execute(
            Address(message=message), list[Receipt], seconds=60, summary="who gets it"
        )

        for receipt in receipts:
            if receipt.outcome == "started":
                own = header.model_copy(update={"receiver": receipt.receiver})
                request = TaskRequest(
                    input=message.payload, tenant=message.tenant, header=own, secrets=chain.secrets or None
                )
                await scheduler.make_room(size_bytes + KIB)
                await scheduler.spawn(
                    WORKFLOW_TYPE, request, receipt.receiver_trace_id, task_queue(receipt.receiver)
                )
        if message.key is not None and receipts[0].outcome != "expired":
            others = [receipt for receipt in receipts if receipt.outcome != "unmatched"]
            receipts = [*await deliver_by_key(scheduler, message, chain.secrets), *others]
        outbox = EventOutbox(chain, scheduler)
        body = {"message": MASKED if any(it.has_secrets for it in receipts) else message.payload}
        for receipt in receipts:
            # A subscriber's first event has the payload. One that nobody got would otherwise be lost.
            kept = body if receipt is receipts[0] else None
            facts = delivery_facts(header, receipt) | {"last": receipt is receipts[-1]}
            chain.append("delivery", workflow.now(), facts, kept, step=broadcast.step, path=broadcast.path)
        await outbox.flush()
        for receipt in receipts:
            if receipt.outcome == "signalled":
                await scheduler.execute(
                    SignalRunning(team=receipt.receiver, message=message),
                    type(None),
                    seconds=3600,
                    summary=f"show it to the running tasks of {receipt.receiver}",
                    cancel_when=lambda: False,
                )
        return receipts


def delivery_facts(header: Header, receipt: Receipt) -> Delivered:
    return cast(Delivered, header.model_dump(mode="json") | receipt.model_dump(exclude={"has_secrets"}))


@workflow.defn(name=ROUTES_TYPE, sandboxed=False)
class Routes:
    """Keeps the routing table in its memo, so a read needs no worker and is never out of date."""

    @workflow.init
    def __init__(self, table: RouteTable) -> None:
        self._table = table
        self._changes = 0

    @workflow.run
    async def run(self, table: RouteTable) -> None:
        await wait_until(lambda: self._changes >= _CHANGES_PER_RUN and workflow.all_handlers_finished())
        workflow.continue_as_new(self._table, memo={ROUTES_MEMO: self._table})

    @workflow.update
    def change(self, change: RouteChange) -> None:
        self._table, self._changes = self._table.changed(change), self._changes + 1
        workflow.upsert_memo({ROUTES_MEMO: self._table})

    @change.validator
    def _keep_within_limit(self, change: RouteChange) -> None:
        if len(self._table.changed(change).model_dump_json().encode()) > _TABLE_BYTES:
            raise ApplicationError(
                f"the routes would come to over {in_units(_TABLE_BYTES)}, which is the limit"
            )

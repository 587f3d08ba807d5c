"""Publishes messages, and reads and changes the routes."""

import asyncio
import secrets
from contextlib import suppress

from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from retinue.activities.bus import change_routes, route_table
from retinue.client.rpc import WORKER_WAIT_SECONDS, explaining
from retinue.schemas.bus import (
    BROADCAST_TYPE,
    BUS_QUEUE,
    Message,
    Published,
    Receipt,
    RouteChange,
    RouteTable,
    broadcast_id,
)
from retinue.schemas.errors import RetinueError
from retinue.services import Services
from retinue.workflows.bus import Parcel
from retinue.workflows.chain import Chain


async def publish(services: Services, message: Message) -> Published:
    temporal, id = await services.temporal(), message.header.id
    workflow_id = broadcast_id(id, message.tenant)
    chain = Chain(
        trace_id=workflow_id,
        task_id=workflow_id,
        team="",
        tenant=message.tenant,
        chain_id="",
        secret=secrets.token_hex(16),
    )
    duplicate, receipts = False, None
    with explaining(id):
        try:
            await temporal.start_workflow(
                BROADCAST_TYPE,
                Parcel(message=message, chain=chain),
                id=workflow_id,
                task_queue=BUS_QUEUE,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                static_summary=f"A message on {message.header.topic}",
            )
        except WorkflowAlreadyStartedError:
            duplicate = True
        broadcast = temporal.get_workflow_handle(workflow_id, result_type=list[Receipt])
        with suppress(TimeoutError):
            receipts = await asyncio.wait_for(broadcast.result(), WORKER_WAIT_SECONDS)
    return Published(id=id, duplicate=duplicate, receipts=receipts)


async def table(services: Services) -> RouteTable:
    with explaining(""):
        return await route_table(await services.temporal())


async def change(services: Services, wanted: RouteChange) -> None:
    with explaining(""):
        changing = asyncio.create_task(change_routes(await services.temporal(), wanted))
        if not (await asyncio.wait([changing], timeout=WORKER_WAIT_SECONDS))[0]:
            changing.cancel()
            await asyncio.gather(changing, return_exceptions=True)
            raise RetinueError(
                "no worker confirmed the change; start one of any team, and look at `retinue routes`"
            )
        changing.result()

"""Publishes messages, and reads and changes the routes."""

import asyncio
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from retinue import clock
from retinue.activities.bus import change_routes, route_table
from retinue.client.core import WORKER_WAIT_SECONDS, Core, task_request
from retinue.client.errors import explaining, validating
from retinue.schemas.base import seconds
from retinue.schemas.bus import (
    BROADCAST_TYPE,
    BUS_QUEUE,
    Header,
    Message,
    Published,
    Receipt,
    Route,
    RouteChange,
    RouteTable,
    broadcast_id,
)
from retinue.schemas.errors import RetinueError
from retinue.schemas.signal import Signal
from retinue.schemas.values.value import digest
from retinue.services import Services
from retinue.teams.expressions.inference import Context, infer
from retinue.teams.expressions.shapes import ANYTHING
from retinue.workflows.runtime.chain import Chain
from retinue.workflows.shared.bus import BroadcastInput


class Bus(Core):
    async def publish(
        self,
        topic: str,
        message: Any = None,
        *,
        id: str | None = None,
        tenant: str = "default",
        sender: str = "user",
        kind: str = "event",
        context: Sequence[str] = (),
        deadline: str | None = None,
        key: str | int | None = None,
        wait: bool = True,
    ) -> Published:
        """Send a message, which starts a task of each team that subscribes to its topic.

        If an earlier message had this `id`, nothing is sent. `sender`, `kind` and `context` (references, such as a
        ticket's id) go in the message's header. `deadline` is a duration that limits the tasks that it starts.

        With a `key`, the message is also a signal for the tasks that wait for its topic and that key. Its id then
        derives from its content, unless one is given.

        With `wait=False`, this returns as soon as Temporal has the message, and the result has no receipts.
        """
        request = task_request(message, tenant, "normal")
        message = request.input
        with validating():
            if key is not None:
                key = Signal.model_validate({"name": topic, "data": message, "key": key}).within_limits().key
            if id is None:
                id = uuid.uuid4().hex[:16] if key is None else digest(topic, key, message)[:24]
            due = None if deadline is None else clock.now() + timedelta(seconds=seconds(deadline))
            header = Header(
                id=id,
                topic=topic,
                sender=sender,
                kind=kind,
                context=list(context),
                deadline=due,
                trace_id=broadcast_id(id, tenant),
            )
        async with self._bus():
            return await _publish(
                self.services,
                Message(header=header, tenant=tenant, payload=request.input, key=key),
                self._workers.new_secret(),
                wait=wait,
            )

    async def routes(self) -> list[dict[str, Any]]:
        """List which teams get which topics: first the routes that an operator has set, then the teams' own."""
        return list((await _read_routes(self.services)).rows())

    async def set_route(
        self, topic: str, weights: Mapping[str, float], *, when: str | None = None, by: str = "user"
    ) -> None:
        """Send each message on a topic to one of several teams, chosen by weight.

        `weights` maps teams' names to weights, and 0 mutes a team. `when` is an expression over `message` that
        limits the route. The teams' own filters still apply.
        """
        with validating():
            route = Route(weights=dict(weights), when=when, by=by)
            infer(route.when, Context({"message": ANYTHING}))
            change = RouteChange(routes={topic: route})
        async with self._bus():
            await _change_routes(self.services, change)

    async def remove_route(self, topic: str) -> None:
        """Remove the route that `set_route` set for a topic. The teams' own subscriptions apply again."""
        if topic not in (await _read_routes(self.services)).routes:
            raise RetinueError(
                f"no route was set for `{topic}`; to mute a team's own subscription, give it the weight 0"
            )
        async with self._bus():
            await _change_routes(self.services, RouteChange(routes={topic: None}))

    async def forget_subscriptions(self, team: str) -> None:
        """Remove a retired team's subscriptions. They come back if one of its workers starts."""
        if team not in (await _read_routes(self.services)).listeners:
            raise RetinueError(f"`{team}` has no subscriptions; `retinue routes` lists them")
        async with self._bus():
            await _change_routes(self.services, RouteChange(listeners={team: None}))


async def _publish(services: Services, message: Message, secret: str, *, wait: bool) -> Published:
    temporal, id = await services.temporal(), message.header.id
    workflow_id = broadcast_id(id, message.tenant)
    chain = Chain(
        trace_id=workflow_id,
        task_id=workflow_id,
        team="",
        tenant=message.tenant,
        chain_id="",
        secret=secret,
    )
    duplicate, receipts = False, None
    with explaining(id):
        try:
            await temporal.start_workflow(
                BROADCAST_TYPE,
                BroadcastInput(message=message, chain=chain),
                id=workflow_id,
                task_queue=BUS_QUEUE,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                static_summary=f"A message on {message.header.topic}",
            )
        except WorkflowAlreadyStartedError:
            duplicate = True
        broadcast = temporal.get_workflow_handle(workflow_id, result_type=list[Receipt])
        with suppress(TimeoutError):
            receipts = await asyncio.wait_for(broadcast.result(), WORKER_WAIT_SECONDS) if wait else None
    return Published(id=id, duplicate=duplicate, receipts=receipts)


async def _read_routes(services: Services) -> RouteTable:
    with explaining():
        return await route_table(await services.temporal())


async def _change_routes(services: Services, wanted: RouteChange) -> None:
    with explaining():
        changing = asyncio.create_task(change_routes(await services.temporal(), wanted))
        if not (await asyncio.wait([changing], timeout=WORKER_WAIT_SECONDS))[0]:
            changing.cancel()
            await asyncio.gather(changing, return_exceptions=True)
            raise RetinueError(
                "no worker confirmed the change; start one of any team, and look at `retinue routes`"
            )
        changing.result()

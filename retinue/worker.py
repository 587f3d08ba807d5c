"""Wires one Temporal worker for one team."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta

from temporalio.worker import Worker

from retinue.activities.background import Background
from retinue.activities.ledger import Ledger
from retinue.activities.models.call import Models
from retinue.activities.models.endpoints import Endpoint
from retinue.activities.notices import Notices, address_of
from retinue.activities.start import Start, breathe, identify
from retinue.activities.steward import StewardLine
from retinue.activities.throttle import Throttle
from retinue.activities.tools import Tools
from retinue.activities.values import Values
from retinue.analytics.database import Database, LedgerUnavailable
from retinue.analytics.writer import Writer
from retinue.schemas.definition import LOCAL, task_queue
from retinue.services import Services
from retinue.teams.load import LoadedTeam
from retinue.workflows.courier import Delivery
from retinue.workflows.notices import Messenger
from retinue.workflows.steward import Steward
from retinue.workflows.task import Task

WORKFLOWS = [Task, Delivery, Messenger, Steward]

# How long a worker that is stopping waits for writes that have passed their timeouts.
_LATE_WRITES_SECONDS = 10

log = logging.getLogger("retinue")


@asynccontextmanager
async def serving(team: LoadedTeam, services: Services) -> AsyncIterator[None]:
    """Serve a team for the length of a block. On leaving it, the calls in flight are allowed to finish."""

    async def serve_locally(name: str) -> Endpoint:
        local = await services.local_model(name, team.folder)
        return Endpoint(LOCAL, "ollama", local.base_url, local.name, calls_tools=local.calls_tools)

    _check_variables(team)
    database = await services.database()
    models_in_use = [model for choices in team.definition.models.values() for model in choices]
    if any(model.provider is None for model in models_in_use):
        services.check_local_models_allowed()
    client, _ = await asyncio.gather(services.temporal(), _migrate(database))
    writer, values, chores, writes = Writer(database), Values(database), Background(), Background()
    ledger, steward = Ledger(writer), StewardLine(client, team.definition, chores)
    throttle = Throttle(steward, chores)
    tools = Tools(team.tools, ledger, values, writes)
    models = Models(serve_locally, ledger, values, steward, throttle)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(chores.close)
        stack.push_async_callback(writer.close)
        stack.push_async_callback(models.close)
        stack.push_async_callback(writes.close, _LATE_WRITES_SECONDS)
        for model in models_in_use:
            await models.prepare(model)
        worker = Worker(
            client,
            task_queue=task_queue(team.name),
            workflows=WORKFLOWS,
            activities=[
                *(Start(team.definition).pin, identify, breathe, ledger.deliver),
                *(models.call_model, tools.call_tool, tools.understand),
                *(steward.consult, steward.find_ended, Notices(throttle).notify),
                *(values.store, values.fetch, values.evaluate, values.join, values.adapt, values.slice),
            ],
            max_concurrent_activities=500,
            # How long a task waits for a worker that has died before another takes it over.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=3),
            max_heartbeat_throttle_interval=timedelta(seconds=1),
            graceful_shutdown_timeout=timedelta(minutes=5),
        )
        await stack.enter_async_context(worker)
        yield


def _check_variables(team: LoadedTeam) -> None:
    """Before any service starts."""
    for choices in team.definition.models.values():
        for model in choices:
            if model.provider is not None:
                Endpoint.of(model.provider_name, model.provider, model.name)
    for _, settings in team.definition.team.hold_settings():
        for channel in settings.notify or ():
            address_of(channel)


async def _migrate(database: Database) -> None:
    try:
        await asyncio.wait_for(database.open(), 15)
    except (LedgerUnavailable, TimeoutError):
        log.warning(
            "ClickHouse at %s does not answer. Tasks run, and their events wait for it.", database.address
        )

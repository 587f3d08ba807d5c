"""Wires one Temporal worker for one team."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta

from temporalio.worker import Worker

from retinue.activities.ledger import Ledger
from retinue.activities.models.call import Models
from retinue.activities.models.endpoints import Endpoint
from retinue.activities.start import Start, breathe, identify
from retinue.activities.tools import Tools
from retinue.activities.values import Values
from retinue.analytics.database import Database, LedgerUnavailable
from retinue.analytics.writer import Writer
from retinue.schemas.definition import LOCAL, task_queue
from retinue.services import Services
from retinue.teams.load import LoadedTeam
from retinue.workflows.courier import Delivery
from retinue.workflows.task import Task

WORKFLOWS = [Task, Delivery]

log = logging.getLogger("retinue")


@asynccontextmanager
async def serving(team: LoadedTeam, services: Services) -> AsyncIterator[None]:
    """Serve a team for the length of a block. On leaving it, the calls in flight are allowed to finish."""

    async def serve_locally(name: str) -> Endpoint:
        local = await services.local_model(name, team.folder)
        return Endpoint(LOCAL, "ollama", local.base_url, local.name, calls_tools=local.calls_tools)

    _check_variables(team)
    database = await services.database()
    writer, values = Writer(database), Values(database)
    ledger = Ledger(writer)
    tools = Tools(team.tools, ledger, values)
    models = Models(serve_locally, ledger, values)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(writer.close)
        stack.push_async_callback(models.close)
        for choices in team.definition.models.values():
            for model in choices:
                await models.prepare(model)
        client, _ = await asyncio.gather(services.temporal(), _migrate(database))
        worker = Worker(
            client,
            task_queue=task_queue(team.name),
            workflows=WORKFLOWS,
            activities=[
                *(Start(team.definition).pin, identify, breathe, ledger.deliver),
                *(models.call_model, tools.call_tool, tools.understand),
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


async def _migrate(database: Database) -> None:
    try:
        await asyncio.wait_for(database.open(), 15)
    except (LedgerUnavailable, TimeoutError):
        log.warning(
            "ClickHouse at %s does not answer. Tasks run, and their events wait for it.", database.address
        )

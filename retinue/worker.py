"""Wires the Temporal workers: one for each team, and one for the bus."""

import asyncio
import gc
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
)
from datetime import timedelta
from functools import cache, partial
from typing import Any

from temporalio.client import Client
from temporalio.worker import Worker

from retinue.activities.background import Background
from retinue.activities.bus import address, announce, change_mailbox, signal_running
from retinue.activities.coordination.coordinator import CoordinatorClient
from retinue.activities.coordination.recovery import Recovery
from retinue.activities.coordination.throttle import Throttle
from retinue.activities.functions import Functions
from retinue.activities.heartbeats import hurry_heartbeats, keep_trying
from retinue.activities.journal import JournalPages
from retinue.activities.ledger import Ledger
from retinue.activities.memory import Memory
from retinue.activities.memory_log import MemoryLog
from retinue.activities.models.call import Models
from retinue.activities.models.providers import Providers, ServeLocally
from retinue.activities.notices import Notices, address_of
from retinue.activities.start import Start, breathe, identify
from retinue.activities.temporal_requests import cancel_self, forward
from retinue.activities.tools.call import Tools
from retinue.activities.tools.results import Results
from retinue.activities.tools.threads import InThread, Running
from retinue.activities.transcripts import Transcripts
from retinue.activities.user_code import UserCode
from retinue.activities.values import Values
from retinue.analytics import definitions
from retinue.analytics.database import Database, LedgerUnavailable
from retinue.analytics.streams import PieceWriter
from retinue.analytics.writer import Writer
from retinue.audit.retention import keep_expiring
from retinue.audit.sweeper import keep_sweeping
from retinue.endpoints import Endpoint
from retinue.links import Links
from retinue.memory.commits import Committer
from retinue.schemas.bus import BUS_QUEUE
from retinue.schemas.team_file.definition import LOCAL, Model, task_queue
from retinue.services import Services
from retinue.teams.load import LoadedTeam
from retinue.teams.tools.event_loop import tool_loop
from retinue.teams.variables import credentials
from retinue.telemetry import Telemetry
from retinue.temporal import sdk
from retinue.temporal.build import BUILD_ID
from retinue.temporal.runner import Runner
from retinue.workflows.runtime.event_outbox import Delivery
from retinue.workflows.shared.bus import Broadcast, Routes
from retinue.workflows.shared.mailbox import Mailbox
from retinue.workflows.shared.memory_committer import MemoryCommitter
from retinue.workflows.shared.notices import NoticeSender
from retinue.workflows.shared.team_coordinator import TeamCoordinator
from retinue.workflows.task import Task

_TEAM_WORKFLOWS = [Task, Delivery, NoticeSender, TeamCoordinator]
_BUS_WORKFLOWS = [Broadcast, Routes, Mailbox, Delivery, MemoryCommitter]
WORKFLOWS = list(dict.fromkeys([*_TEAM_WORKFLOWS, *_BUS_WORKFLOWS]))

# The model SDKs' pools hold 1,000 connections. The rest is room for tools and deliveries.
_CALLS_AT_ONCE = 1200

# How long a worker that is stopping waits for writes that have passed their timeouts.
_LATE_WRITES_SECONDS = 10

log = logging.getLogger("retinue")


class Platform:
    """What a worker process runs on. The simulator replaces it."""

    audits = True
    """Whether workers check the ledger against Temporal's histories."""

    shared_loop: asyncio.AbstractEventLoop | None = None
    """An application's own loop, if async tools and functions are to run there."""

    def worker(
        self,
        client: Client,
        queue: str,
        workflows: Sequence[type],
        activities: Sequence[Callable[..., Any]],
        grace: timedelta,
        **options: Any,
    ) -> AbstractAsyncContextManager[Any]:
        if Task in workflows:
            options["unsandboxed_workflow_runner"] = Runner(lambda: worker, hurry_heartbeats)
            _freeze_the_heap()
        worker: Worker = Worker(
            client,
            task_queue=queue,
            workflows=workflows,
            activities=activities,
            graceful_shutdown_timeout=grace,
            build_id=BUILD_ID,
            **options,
        )
        if workflows:
            sdk.check_private_parts(worker)
        return worker

    def providers(self, serve_locally: ServeLocally) -> Providers:
        return Providers(serve_locally)

    def start_tool(self, call: Callable[[], Any], then: Callable[[Any], Any]) -> Running:
        return InThread(call, then, self.users_loop)

    def users_loop(self) -> asyncio.AbstractEventLoop:
        return self.shared_loop or tool_loop()

    def waiting_for_users(self) -> AbstractContextManager[None]:
        return nullcontext()

    def new_secret(self) -> str:
        return secrets.token_hex(16)


@asynccontextmanager
async def serving(
    team: LoadedTeam, name: str, services: Services, platform: Platform, *, has_secrets: bool
) -> AsyncIterator[None]:
    """Serve a team for the length of a block. On leaving it, the calls in flight are allowed to finish."""

    async def serve_locally(model: str) -> Endpoint:
        local = await services.local_model(model, team.folder)
        return Endpoint(LOCAL, "ollama", "ollama", local.base_url, local.name, calls_tools=local.calls_tools)

    database = await services.database()
    client, telemetry = await services.temporal(), Telemetry(services.meter)
    writer, values, background, writes = (
        Writer(database, services.settings.ledger_keys, telemetry.observe),
        Values(database, seal=has_secrets),
        Background(),
        Background(),
    )
    ledger, coordinator = Ledger(writer), CoordinatorClient(client, name, team.definition, background)
    throttle = Throttle(coordinator, background)
    committer = Committer(client, database)
    memory = Memory(database, committer, team.folder, coordinator.is_frozen)
    user_code, results = (
        UserCode(platform.users_loop, platform.waiting_for_users),
        _results_for(team, has_secrets),
    )
    functions = Functions(
        team,
        f"{task_queue(name)}@{platform.new_secret()[:12]}" if team.functions else "",
        values,
        results,
        user_code,
        background,
    )
    tools = Tools(
        team,
        ledger,
        values,
        memory,
        writes,
        coordinator,
        results=results,
        resources=user_code.resources,
        start_tool=platform.start_tool,
    )
    recovery = Recovery(name, team.definition, database)
    providers = platform.providers(serve_locally)
    start = Start(team.definition, database, platform.new_secret)
    transcripts, pages = Transcripts(values), JournalPages(values)
    models = Models(
        providers, ledger, values, transcripts, coordinator, throttle, PieceWriter(database, background.start)
    )
    async with AsyncExitStack() as stack:
        stack.callback(telemetry.close)
        stack.push_async_callback(committer.close)
        stack.push_async_callback(background.close)
        stack.push_async_callback(writer.close)
        stack.push_async_callback(providers.close)
        for tool in team.tools.values():
            stack.push_async_callback(tool.close)
        await stack.enter_async_context(user_code.opening(team.resources))
        stack.callback(functions.close)
        stack.push_async_callback(writes.close, _LATE_WRITES_SECONDS)
        for model in _models_of(team):
            await providers.prepare(model)
        worker = platform.worker(
            client,
            task_queue(name),
            workflows=_TEAM_WORKFLOWS,
            activities=[
                *(start.pin, start.refresh, identify, breathe, ledger.deliver),
                *(models.call_model, tools.call_tool, tools.understand),
                *(models.relay_model, functions.advance, functions.store_outcomes, functions.validate_answer),
                *(
                    coordinator.ask_coordinator,
                    coordinator.find_ended,
                    Notices(throttle, Links(services.settings), database).notify,
                ),
                *(values.store, values.fetch, values.evaluate, values.join, values.adapt, values.slice),
                *(values.match, forward, cancel_self),
                *(coordinator.find_freeze, recovery.read_previous_run, recovery.read_ledger),
                *(transcripts.store_messages, transcripts.plan_compaction, transcripts.read_result),
                *(pages.store_writes, pages.find_writes, pages.newest_writes, change_mailbox),
                *(memory.bookmark, memory.recall_answer, memory.keep_answer),
                *(memory.store_anchors, memory.read_anchors),
            ],
            max_concurrent_activities=_CALLS_AT_ONCE,
            max_cached_workflows=2 * _CALLS_AT_ONCE,
            # How long a task waits for a worker that has died before another takes it over.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=3),
            max_heartbeat_throttle_interval=timedelta(seconds=1),
            grace=timedelta(minutes=5),
        )
        if name == team.name:
            memory.importing = background.start(memory.import_knowledge(team))
        recording = background.start(
            keep_trying(lambda: definitions.record(database, team.definition, team.file), waiting_to=None)
        )
        if team.functions:
            own = platform.worker(
                client,
                functions.queue,
                workflows=[],
                activities=[functions.advance, functions.close_session],
                max_concurrent_activities=_CALLS_AT_ONCE,
                max_heartbeat_throttle_interval=timedelta(seconds=1),
                grace=timedelta(minutes=5),
            )
            await stack.enter_async_context(own)
        await stack.enter_async_context(worker)
        if platform.audits:
            sweep = partial(keep_sweeping, client, database, writer, task_queue(name))
            background.keep_running(sweep, "terminated workflows")
        if name == team.name:
            await announce(client, team.definition.team)
            # Clients find the team by its name in ClickHouse. The wait is short, since a worker has to start
            # without it too.
            await asyncio.wait([recording], timeout=5)
        yield


@asynccontextmanager
async def serving_bus(services: Services, platform: Platform) -> AsyncIterator[None]:
    database = await services.database()
    client, _ = await asyncio.gather(services.temporal(), _migrate(database))
    writer = Writer(database, services.settings.ledger_keys)
    memory_log, background = MemoryLog(database), Background()
    worker = platform.worker(
        client,
        BUS_QUEUE,
        workflows=_BUS_WORKFLOWS,
        activities=[
            address,
            signal_running,
            change_mailbox,
            breathe,
            Ledger(writer).deliver,
            memory_log.survey_drafts,
            memory_log.append_drafts,
        ],
        # The bus's histories are short, so replaying them is better than waiting for a worker that has died.
        max_cached_workflows=0,
        grace=timedelta(seconds=10),
    )
    try:
        async with worker:
            if platform.audits:
                sweep = partial(keep_sweeping, client, database, writer, BUS_QUEUE)
                background.keep_running(sweep, "terminated workflows")
            if retention := services.settings.retention:
                expire = partial(keep_expiring, database, services.settings.ledger_keys, retention)
                background.keep_running(expire, "retention")
            yield
    finally:
        await background.close()
        await writer.close()


async def check_ready(team: LoadedTeam, services: Services) -> None:
    """Check a team's settings before anything connects.

    Variables come first, so that no service starts for a team that lacks one.
    """
    models = _models_of(team)
    for model in models:
        if model.provider is not None:
            Endpoint.of_model(model)
    if provider := team.definition.embedding.provider:
        Endpoint.of("the embedder", provider, team.definition.embedding.name)
    for _, settings in team.definition.team.hold_settings():
        for channel in settings.notify or ():
            address_of(channel)
    if services.settings.deployed:
        await services.database()
    if any(model.provider is None for model in models):
        services.check_local_models_allowed()


def _models_of(team: LoadedTeam) -> list[Model]:
    return [model for choices in team.definition.models.values() for model in choices]


def _results_for(team: LoadedTeam, has_secrets: bool) -> Results:
    providers = [model.provider for model in _models_of(team) if model.provider]
    names = (name for provider in providers for name in provider.header_variables(only_secrets=True))
    return Results(credentials(names), has_secrets)


@cache
def _freeze_the_heap() -> None:
    """Exempt the SDKs' many permanent objects from garbage collection, which would scan them at each full pass."""
    gc.freeze()


async def _migrate(database: Database) -> None:
    try:
        await asyncio.wait_for(database.open(), 15)
    except (LedgerUnavailable, TimeoutError):
        log.warning(
            "ClickHouse at %s does not answer. Tasks run, and their events wait for it.", database.address
        )

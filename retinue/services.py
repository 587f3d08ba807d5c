"""Connects to Temporal and ClickHouse: those that the settings name, or else the embedded ones."""

import asyncio
import logging
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from retinue.analytics.database import Database
from retinue.analytics.streams import Feed
from retinue.embedded import clickhouse, ollama, temporal
from retinue.embedded.home import Home
from retinue.schemas.errors import RetinueError, Unavailable
from retinue.settings import Settings

if TYPE_CHECKING:
    from temporalio.client import Client as TemporalClient
    from temporalio.common import MetricMeter
    from temporalio.runtime import Runtime

# The SDK's default buckets end at 10 s, which many model calls exceed.
_LATENCY_BUCKETS_MS = [seconds * 1000 for seconds in (0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 300, 3600, 86_400)]


@cache
def _runtime(metrics: str | None) -> "Runtime":
    """The SDK's runtime. Its logs are forwarded, since by default the core writes them to standard output."""
    from temporalio import runtime

    forwarding = runtime.LogForwardingConfig(logging.getLogger("temporalio.core"))
    logs = runtime.LoggingConfig(runtime.TelemetryFilter(core_level="ERROR", other_level="ERROR"), forwarding)
    buckets = {
        f"retinue_{name}_latency_ms": _LATENCY_BUCKETS_MS for name in ("task", "model_call", "tool_call")
    }
    shown = runtime.PrometheusConfig(metrics, histogram_bucket_overrides=buckets) if metrics else None
    try:
        return runtime.Runtime(
            telemetry=runtime.TelemetryConfig(
                logging=logs, metrics=shown, metric_prefix="" if metrics else None
            )
        )
    except ValueError as error:
        raise RetinueError(
            f"cannot serve metrics at {metrics} ({error}); give a free address like 127.0.0.1:9464"
        ) from None


class Services:
    """The connections to the services.

    Each is opened on first use, after starting the service if it is embedded.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.home = Home(settings.home)
        self.temporal_ui = settings.temporal_ui
        self._temporal: TemporalClient | None = None
        self._database: Database | None = None
        self._feed: Feed | None = None
        self._connecting_temporal = asyncio.Lock()
        self._connecting_database = asyncio.Lock()

    async def temporal(self) -> "TemporalClient":
        async with self._connecting_temporal:
            self._temporal = self._temporal or await self._connect_temporal()
        return self._temporal

    async def database(self) -> Database:
        async with self._connecting_database:
            self._database = self._database or Database(await self._clickhouse_url())
        return self._database

    async def feed(self) -> Feed:
        database = await self.database()
        self._feed = self._feed or Feed(database)
        return self._feed

    @property
    def meter(self) -> "MetricMeter | None":
        return _runtime(self.settings.metrics).metric_meter if self.settings.metrics else None

    def check_local_models_allowed(self) -> None:
        if self.settings.deployed:
            raise RetinueError(
                "TEMPORAL_ADDRESS is set, so no local model starts; name a model in the team file, "
                "with --model or in RETINUE_MODEL"
            )

    async def local_model(self, name: str, folder: Path) -> ollama.LocalModel:
        self.check_local_models_allowed()
        return await asyncio.to_thread(ollama.serve, self.home, name, folder)

    async def close(self) -> None:
        """Closes connections. Embedded services keep running."""
        if self._database is not None:
            await self._database.close()

    async def _connect_temporal(self) -> "TemporalClient":
        from temporalio.client import Client as TemporalClient
        from temporalio.envconfig import ClientConfig

        from retinue.temporal.encryption import data_converter

        converter, runtime = data_converter(self.settings.payload_keys), _runtime(self.settings.metrics)
        if self.settings.temporal_address is not None:
            config = ClientConfig.load_client_connect_config()
            config["target_host"] = self.settings.temporal_address
        else:
            record = await asyncio.to_thread(self.home.ensure, temporal.Temporal())
            config = {"target_host": temporal.address(record)}
            self.temporal_ui = temporal.ui(record)
        try:
            return await TemporalClient.connect(**config, data_converter=converter, runtime=runtime)
        except (RuntimeError, ValueError) as error:
            reason = "does not answer" if "ConnectError" in str(error) else f"cannot be used ({error})"
            raise Unavailable(
                f"Temporal at {config['target_host']} {reason}; check TEMPORAL_ADDRESS"
            ) from error

    async def _clickhouse_url(self) -> str:
        if self.settings.clickhouse_url is not None:
            return self.settings.clickhouse_url
        if self.settings.deployed:
            raise RetinueError(
                "TEMPORAL_ADDRESS is set, so no ClickHouse starts here; set RETINUE_CLICKHOUSE_URL"
            )
        return clickhouse.url(await asyncio.to_thread(self.home.ensure, clickhouse.ClickHouse()))

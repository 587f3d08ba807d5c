"""`up`, `down` and `status`."""

import asyncio
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from retinue.cli.options import Json, blocking
from retinue.cli.output import print_json, print_text, say

if TYPE_CHECKING:
    from retinue.settings import Settings

ShowSecrets = Annotated[
    bool, typer.Option("--show-secrets", help="Show ClickHouse's full credential, not the read-only one.")
]


@blocking
async def up(json: Json = False, show_secrets: ShowSecrets = False) -> None:
    """Start Temporal and ClickHouse in the background, or restart one that has died."""
    from retinue.services import Services
    from retinue.settings import Settings

    services = Services(Settings.from_environment())
    if services.settings.deployed:
        say("TEMPORAL_ADDRESS is set, so nothing starts here.")
    else:
        _, database = await asyncio.gather(services.temporal(), services.database())
        try:
            await database.open()
        finally:
            await services.close()
    status(json, show_secrets)


def down() -> None:
    """Stop the embedded services. Their data stays, and running tasks go on after `up`."""
    from retinue.embedded import SERVICES
    from retinue.embedded.home import Home
    from retinue.settings import Settings

    home = Home(Settings.from_environment().home)
    stopped = [service.title for service in SERVICES if home.stop(service.name)]
    say(f"Stopped {', '.join(stopped)}." if stopped else "Nothing was running.")


def status(json: Json = False, show_secrets: ShowSecrets = False) -> None:
    """Say which services are running, and where."""
    from retinue.settings import Settings

    settings = Settings.from_environment()
    found = _addresses(settings, show_secrets=show_secrets)
    if json:
        print_json(found)
        return
    temporal, clickhouse = found["temporal"], found["clickhouse"]
    ui = f", UI at {temporal['ui']}" if temporal["ui"] else ""
    print_text(f"Temporal     {_state(temporal, 'address', settings.temporal_address)}{ui}")
    print_text(f"ClickHouse   {_state(clickhouse, 'url', settings.clickhouse_url)}")
    print_text(f"Local model  {_state(found['local_model'], 'url', None)}")
    print_text(f"Home         {found['home']}")


def _state(service: dict[str, Any], key: str, configured: str | None) -> str:
    if configured:
        return f"{service[key]}, from the environment"
    return f"{service[key]}, pid {service['pid']}" if service["pid"] else "not running"


def _addresses(settings: "Settings", *, show_secrets: bool) -> dict[str, Any]:
    from retinue.embedded import clickhouse, ollama, temporal
    from retinue.embedded.home import Home

    url = settings.clickhouse_url
    if url and not show_secrets:
        parts = urlsplit(url)
        url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    found: dict[str, Any] = {
        "home": str(settings.home),
        "temporal": {"address": settings.temporal_address, "ui": settings.temporal_ui, "pid": None},
        "clickhouse": {"url": url, "pid": None},
        "local_model": {"url": None, "pid": None},
    }
    if settings.deployed:
        return found
    home = Home(settings.home)
    if record := home.record(temporal.Temporal.name):
        found["temporal"] = {
            "address": temporal.address(record),
            "ui": temporal.ui(record),
            "pid": record.pid,
        }
    if not url and (record := home.record(clickhouse.ClickHouse.name)):
        found["clickhouse"] = {"url": clickhouse.url(record, read_only=not show_secrets), "pid": record.pid}
    if record := home.record(ollama.Ollama.name):
        found["local_model"] = {"url": ollama.url(record), "pid": record.pid}
    return found

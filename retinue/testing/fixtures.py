"""Pytest finds these by itself once Retinue is installed. Nothing starts until a test asks for one."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from retinue.testing.scripted_model import ScriptedModel

if TYPE_CHECKING:
    from retinue.schemas.envelope import Envelope
    from retinue.settings import Settings


@pytest.fixture(scope="session")
def retinue_settings(tmp_path_factory: pytest.TempPathFactory) -> Iterator["Settings"]:
    """For `Client(retinue_settings)`: a home for this test session, whatever the environment points at."""
    from retinue.embedded import SERVICES
    from retinue.embedded.home import Home
    from retinue.settings import Settings

    settings = Settings(home=tmp_path_factory.mktemp("retinue"))
    yield settings
    for service in SERVICES:
        Home(settings.home).stop(service.name)


@pytest.fixture
def scripted_model() -> Iterator[ScriptedModel]:
    """Fails the test if a request had no reply, or a scripted reply was never asked for."""
    with ScriptedModel() as model:
        yield model
    model.assert_finished()


@pytest.fixture
def run_team(retinue_settings: "Settings", scripted_model: ScriptedModel) -> Callable[..., "Envelope"]:
    """`run_team(path, input, **options)` runs one task. The options are those of `Client.start`."""
    from retinue.client import Client

    async def once(path: str | Path, input: Any, model: str | None, options: dict[str, Any]) -> "Envelope":
        async with Client(retinue_settings) as client:
            return await client.run(scripted_model.serving(client.load(path, model=model)), input, **options)

    def run(path: str | Path, input: Any = None, *, model: str | None = None, **options: Any) -> "Envelope":
        # In a thread, so that an async test can call it too.
        thread = ThreadPoolExecutor(1)
        try:
            return thread.submit(asyncio.run, once(path, input, model, options)).result()
        finally:
            thread.shutdown(wait=False)

    return run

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
    from retinue.schemas.hold import Hold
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
    """`run_team(path, input, on_hold=..., **options)` runs one task. The options are those of `Client.start`.

    `on_hold` is given each `Hold`, and returns a decision, or the arguments of `Client.answer` as a dict.
    """
    from retinue.client import Client

    async def once(
        path: str | Path,
        input: Any = None,
        *,
        model: str | None = None,
        on_hold: "Callable[[Hold], str | dict[str, Any]]" = _unexpected,
        **options: Any,
    ) -> "Envelope":
        async with Client(retinue_settings) as client:
            team = scripted_model.serving(client.load(path, model=model))
            async with client.worker(team):
                task = await client.start(team, input, **options)
                try:
                    while isinstance(outcome := await task.result_or_holds(), list):
                        hold = await client.hold(outcome[0].hold_id)
                        given = on_hold(hold)
                        answer: Any = {"decision": given} if isinstance(given, str) else given
                        await client.answer(hold.hold_id, **{"by": [*hold.approvers, "test"][0]} | answer)
                except Exception:
                    await task.cancel()
                    await task.result()
                    raise
                return outcome

    def run(*arguments: Any, **options: Any) -> "Envelope":
        # In a thread, so that an async test can call it too.
        thread = ThreadPoolExecutor(1)
        try:
            return thread.submit(asyncio.run, once(*arguments, **options)).result()
        finally:
            thread.shutdown(wait=False)

    return run


def _unexpected(hold: "Hold") -> str:
    raise AssertionError(f"the task waits for a person, and the test has no `on_hold`:\n{hold.summary}")

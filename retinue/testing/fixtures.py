"""Pytest finds these by itself once Retinue is installed. Nothing starts until a test asks for one."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from retinue.testing.scripted_model import ScriptedModel

if TYPE_CHECKING:
    from retinue.client import TaskHandle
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

    `on_hold` is given each `Hold`. It returns a decision, the arguments of `Client.answer` as a dict, or None to
    leave the hold unanswered. `signals` has the data of each signal to send, by name.
    With `in_memory=True`, no service starts, and waits take no time.
    """
    from retinue.client import Client
    from retinue.schemas.errors import Conflict
    from retinue.simulator import Simulation, run_virtually

    async def attended(
        client: Client,
        wait: "Callable[[TaskHandle, set[str]], Awaitable[Envelope | list[Hold]]]",
        path: str | Path,
        input: Any = None,
        *,
        model: str | None = None,
        on_hold: "Callable[[Hold], str | dict[str, Any] | None]" = _unexpected,
        signals: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> "Envelope":
        team = scripted_model.serving(client.load(path, model=model))
        async with client.worker(team):
            task, unanswered = await client.start(team, input, **options), set[str]()
            try:
                for name, data in (signals or {}).items():
                    # The task may have failed already, and its envelope then says why.
                    with suppress(Conflict):
                        await task.signal(name, data)
                while isinstance(outcome := await wait(task, unanswered), list):
                    hold = await client.hold(outcome[0].hold_id)
                    if (given := on_hold(hold)) is None:
                        unanswered.add(hold.hold_id)
                        continue
                    if not isinstance(given, str | Mapping):
                        raise TypeError(
                            f'`on_hold` returned {given!r}; return a decision such as "approve", '
                            "a dict of the arguments of `Client.answer`, or None"
                        )
                    answer: Any = {"decision": given} if isinstance(given, str) else given
                    await client.answer(hold.hold_id, **{"by": [*hold.approvers, "test"][0]} | answer)
            except Exception:
                await task.cancel()
                await task.result()
                raise
            return outcome

    async def on_services(*arguments: Any, **options: Any) -> "Envelope":
        async with Client(retinue_settings) as client:
            return await attended(
                client, lambda task, known: task.result_or_holds(known), *arguments, **options
            )

    async def simulated(*arguments: Any, **options: Any) -> "Envelope":
        async with Simulation(settings=retinue_settings) as simulation, simulation.failing_on_a_stall():
            return await attended(simulation.client, simulation.result_or_holds, *arguments, **options)

    def run(*arguments: Any, in_memory: bool = False, **options: Any) -> "Envelope":
        def task() -> "Envelope":
            if in_memory:
                return run_virtually(simulated(*arguments, **options))
            return asyncio.run(on_services(*arguments, **options))

        # In a thread, so that an async test can call it too.
        thread = ThreadPoolExecutor(1)
        try:
            return thread.submit(task).result()
        finally:
            thread.shutdown(wait=False)

    return run


def _unexpected(hold: "Hold") -> str:
    raise AssertionError(f"the task waits for a person, and the test has no `on_hold`:\n{hold.summary}")

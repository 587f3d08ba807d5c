from dataclasses import replace

import pytest
from hypothesis import settings as hypothesis_settings
from rig import Rig

from retinue.embedded import SERVICES, clickhouse, ollama
from retinue.embedded.home import Home
from retinue.embedded.temporal import Temporal
from retinue.hub import ModelRefused
from retinue.settings import Settings
from retinue.teams.models import SMALLEST_LOCAL_MODEL

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


async def audited(settings, model, folder):
    async with Rig(settings, model, folder) as rig:
        yield rig
        if rig.tasks:
            await rig.audit()


@pytest.fixture
async def rig(retinue_settings, scripted_model, tmp_path):
    async for rig in audited(retinue_settings, scripted_model, tmp_path):
        yield rig


@pytest.fixture
def model(scripted_model):
    return scripted_model


@pytest.fixture(scope="session")
def restless_settings(retinue_settings, tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("restless"))
    home.ensure(Temporal(dynamic_config=("limit.historyCount.suggestContinueAsNew=20",)))
    url = clickhouse.url(Home(retinue_settings.home).ensure(clickhouse.ClickHouse()))
    yield replace(retinue_settings, home=home.path, clickhouse_url=url)
    home.stop(Temporal.name)


@pytest.fixture
async def restless(restless_settings, scripted_model, tmp_path):
    """A rig whose Temporal asks each run to continue as new after about three activities."""
    async for rig in audited(restless_settings, scripted_model, tmp_path):
        yield rig


@pytest.fixture
async def alone(scripted_model, tmp_path):
    """A rig with services of its own, for a test that kills them."""
    settings = Settings(home=tmp_path / "home")
    try:
        async for rig in audited(settings, scripted_model, tmp_path):
            yield rig
    finally:
        for service in SERVICES:
            Home(settings.home).stop(service.name)


@pytest.fixture
def real_local_model(alone):
    """Skips the test if the hub refuses the default model. Any other fault in getting it fails the test."""
    try:
        ollama.serve(Home(alone.settings.home), SMALLEST_LOCAL_MODEL.partition(":")[2], alone.folder)
    except ModelRefused as refusal:
        pytest.skip(f"the real local model cannot be had: {refusal}")

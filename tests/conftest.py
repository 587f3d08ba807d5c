"""What is slow to import is imported where it is used, since xdist starts no worker until this has loaded."""

import asyncio
import gc
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import processes
import pytest
from hypothesis import settings as hypothesis_settings

from retinue.embedded import SERVICES, clickhouse, ollama
from retinue.embedded.home import HOST, Home
from retinue.embedded.temporal import Temporal
from retinue.hub import ModelRefused
from retinue.settings import Settings

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


# A test that asks for one of these needs the real services. Any other that does says so with the mark.
_NEED_SERVICES = {"alone", "open_page", "page", "run_team", "served", "signed"}
# The tests that ask for one of these go to one worker, so that only that one starts the fixture's services.
# The group `heavy` has the tests that keep both cores busy. Side by side, they would starve all the others.
_GROUPS = {"open_page": "manual", "restless": "restless", "real_local_model": "heavy"}
_IN_MEMORY = "/dev/shm"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _NEED_SERVICES & set(item.fixturenames) and item.path.parent.name != "simulator":
            item.add_marker("services")
        for name, group in _GROUPS.items() if item.get_closest_marker("services") else ():
            if name in item.fixturenames:
                item.add_marker(pytest.mark.xdist_group(group))
    # The longest come first, so that no worker is left with one at the end.
    items.sort(key=lambda item: [not item.get_closest_marker(name) for name in ("slow", "services")])


def pytest_asyncio_loop_factories(config, item):
    from retinue.simulator import VirtualLoop

    names = set(getattr(item, "fixturenames", None) or item._fixtureinfo.names_closure)
    is_simulated = {"rig", "restless"} & names and not (_NEED_SERVICES & names or needs_services(item))
    return {"loop": VirtualLoop if is_simulated else asyncio.new_event_loop}


def needs_services(item):
    return item.get_closest_marker("services") is not None or item.config.getoption("services")


def pytest_addoption(parser):
    parser.addoption(
        "--services", action="store_true", help="Run the simulator's tests on the real services."
    )
    parser.addoption("--cold", action="store_true", help="Start each process anew, and fork none.")


def keep_files_in_memory():
    """The services sync each write to disk, which guards against a loss of power and against no test's kill.

    A container's /dev/shm is often too small, or may hold no programs. Set TMPDIR to use a disk anyway.
    """
    with suppress(OSError):
        memory = os.statvfs(_IN_MEMORY)
        is_roomy = memory.f_bavail * memory.f_frsize > 6 * 2**30
        if is_roomy and not memory.f_flag & os.ST_NOEXEC and os.access(_IN_MEMORY, os.W_OK):
            tempfile.tempdir = os.environ.setdefault("TMPDIR", _IN_MEMORY)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    keep_files_in_memory()
    # Each worker has a Temporal of its own, which on one core spends less of its time looking for work.
    os.environ.setdefault("GOMAXPROCS", "1")
    processes.is_cold |= config.getoption("cold")
    # With these taken, each service gets a random port. On a usual one, a service that a test has killed would
    # lose its port to the next that any other test starts.
    for port in (port for service in SERVICES for port in service.usual_ports):
        with suppress(OSError):
            config.add_cleanup(socket.create_server((HOST, port)).close)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting tests is mostly imports, whose objects live for ever. The garbage collector can leave them be."""
    gc.disable()
    try:
        # Or, with PYTHONDONTWRITEBYTECODE, each worker would rewrite each test's assertions on each run.
        with patch.object(sys, "dont_write_bytecode", False):
            return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)
        gc.enable()


def pytest_sessionfinish():
    """Or pytest would search the whole heap for garbage five times, which takes seconds."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def one_tls_context():
    """Or each model's client would read the system's certificates again, which takes longer than most tests."""
    import httpcore2

    with patch.object(httpcore2, "default_ssl_context", cache(httpcore2.default_ssl_context)):
        yield


async def audited(rig):
    async with rig:
        yield rig
        if rig.tasks:
            await rig.audit()


@pytest.fixture
async def rig(retinue_settings, scripted_model, tmp_path):
    from rig import Rig, SimulatedRig

    from retinue.simulator import VirtualLoop

    kind = SimulatedRig if isinstance(asyncio.get_running_loop(), VirtualLoop) else Rig
    async for rig in audited(kind(retinue_settings, scripted_model, tmp_path)):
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
async def restless(request, retinue_settings, scripted_model, tmp_path):
    """A rig whose Temporal asks each run to continue as new after about three activities."""
    from rig import Rig, SimulatedRig

    from retinue.simulator.server import Conditions

    if needs_services(request.node):
        made = Rig(request.getfixturevalue("restless_settings"), scripted_model, tmp_path)
    else:
        made = SimulatedRig(retinue_settings, scripted_model, tmp_path, Conditions(long_events=20))
    async for rig in audited(made):
        yield rig


@pytest.fixture
async def alone(scripted_model, tmp_path):
    """A rig with services of its own, for a test that kills them."""
    from rig import Rig

    settings = Settings(home=tmp_path / "home")
    try:
        async for rig in audited(Rig(settings, scripted_model, tmp_path)):
            yield rig
    finally:
        home = Home(settings.home)
        # Asked to stop, Temporal takes a second, and nothing will read its data again.
        if (record := home.record(Temporal.name)) and record.pid:
            os.kill(record.pid, signal.SIGKILL)
        for service in SERVICES:
            home.stop(service.name)


@pytest.fixture
def real_local_model(alone):
    """Skips the test if the hub refuses the default model. Any other fault in getting it fails the test."""
    from retinue.teams.models import SMALLEST_LOCAL_MODEL

    try:
        ollama.serve(Home(alone.settings.home), SMALLEST_LOCAL_MODEL.partition(":")[2], alone.folder)
    except ModelRefused as refusal:
        pytest.skip(f"the real local model cannot be had: {refusal}")

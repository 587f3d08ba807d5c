import os
import sys
from pathlib import Path

import processes
import pytest
from manual.reader import Reader
from rig import environment

from retinue.embedded import SERVICES
from retinue.embedded.home import Home
from retinue.settings import Settings


@pytest.fixture(scope="session")
def manual_settings(tmp_path_factory):
    """The pages stop their services and verify the whole ledger, so they share a home with no other test."""
    settings = Settings(home=tmp_path_factory.mktemp("manual"))
    yield settings
    for service in SERVICES:
        Home(settings.home).stop(service.name)


@pytest.fixture
def retinue_settings(manual_settings):
    return manual_settings


@pytest.fixture(scope="session")
def warm_programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    if not processes.is_cold:
        processes.script(folder / "retinue", processes.python(), "-m", "retinue")
    return folder


@pytest.fixture
def open_page(retinue_settings, scripted_model, warm_programs, tmp_path, monkeypatch):
    variables = environment(
        retinue_settings,
        RETINUE_MODEL="openai:gpt-6-luna",
        PATH=os.pathsep.join([str(warm_programs), str(Path(sys.executable).parent), os.environ["PATH"]]),
    )
    for name in os.environ.keys() - variables.keys():
        monkeypatch.delenv(name)
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    monkeypatch.chdir(tmp_path)
    return lambda page: Reader(page, tmp_path, scripted_model.url)

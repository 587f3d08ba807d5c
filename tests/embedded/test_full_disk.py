"""Fills a real file system. The cases run in a mount namespace, where a small one can be had."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from rig import until

pytestmark = pytest.mark.services

UNSHARE = ["unshare", "--map-root-user", "--mount"]
INSIDE = "RETINUE_TEST_NAMESPACE" in os.environ
inside = pytest.mark.skipif(not INSIDE, reason="the test below runs it")


def small_disk(folder):
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "none", folder], check=True)


@contextmanager
def full(folder):
    with (folder / "ballast").open("wb", buffering=0) as ballast, pytest.raises(OSError) as stopped:
        while True:
            ballast.write(bytes(4096))
    assert stopped.value.errno == errno.ENOSPC
    try:
        yield
    finally:
        (folder / "ballast").unlink()


@inside
async def test_with_clickhouses_disk_full_tasks_finish_and_their_events_follow(alone, caplog):
    small_disk(disk := alone.settings.home / "clickhouse")
    await alone.serve("flow: [{tool: pay}]", "@tool\ndef pay(): return did('pay')")
    with full(disk):
        assert (await (await alone.start()).result()).status == "success"
        assert "ClickHouse's disk is full" in caplog.text
    assert await until(lambda: alone.column("tasks", "status", "status = 'success'")) == ["success"]


@inside
async def test_with_temporals_disk_full_nothing_starts_and_nothing_is_lost(alone):
    small_disk(disk := alone.settings.home / "temporal")
    hold = await alone.held(
        "flow: [{approval: Pay}, {tool: pay}]", tools="@tool\ndef pay(): return did('pay')"
    )
    with full(disk):
        # SQLite first uses up the room that its log already has.
        for _ in range(30):
            given = os.urandom(250_000).hex().encode()
            if (refused := await alone.cli("run", alone.name, "-", "--detach", stdin=given)).returncode:
                break
        assert (refused.returncode, "If its disk is full" in refused.stderr) == (2, True), refused.stderr
    await alone.answer(hold, "approve")
    assert ((await alone.result()).status, alone.effects) == ("success", ["pay"])


@pytest.mark.skipif(INSIDE or sys.platform != "linux", reason="it needs Linux's namespaces")
@pytest.mark.slow
def test_a_full_disk_gives_a_clear_error_and_loses_nothing(tmp_path):
    if subprocess.run([*UNSHARE, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("this user may not mount")
    command = [
        *UNSHARE,
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        f"--basetemp={tmp_path}/inner",
        __file__,
    ]
    ran = subprocess.run(
        command, env=os.environ | {"RETINUE_TEST_NAMESPACE": "1"}, capture_output=True, text=True
    )
    assert "2 passed" in ran.stdout, ran.stdout

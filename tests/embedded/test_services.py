import asyncio
import os
import signal

import orjson
import psutil
from rig import until


async def test_services_start_once_on_loopback_and_keep_their_data_and_ports(alone):
    ups = await asyncio.gather(*(alone.cli("up", "--json") for _ in range(2)))
    first, second = (orjson.loads(up.stdout) for up in ups)
    assert first == second
    assert first["clickhouse"]["url"].startswith("http://reader:")
    pids = [first[name]["pid"] for name in ("temporal", "clickhouse")]
    sockets = [socket for pid in pids for socket in psutil.Process(pid).net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}

    alone.write("flow: [{tool: echo}]")
    await alone.cli("run", ".", "kept", "--id", "old")
    os.kill(pids[1], signal.SIGKILL)
    await until(lambda: not alone.client.services.home.record("clickhouse").pid)
    await alone.cli("down")
    assert orjson.loads((await alone.cli("status", "--json")).stdout)["temporal"]["pid"] is None

    again = orjson.loads((await alone.cli("up", "--json")).stdout)
    assert again["clickhouse"]["url"] == first["clickhouse"]["url"]
    assert again["temporal"]["address"] == first["temporal"]["address"]
    assert (await (await alone.client.task("old")).result()).data == "kept"
    assert await alone.column("tasks", "trace_id") == ["old"]


async def test_a_machine_that_points_at_a_deployment_starts_nothing(alone):
    alone.write("llm: {}\nflow: [{agent: a}]")
    elsewhere = {"TEMPORAL_ADDRESS": "127.0.0.1:9"}
    no_ledger = await alone.cli("worker", ".", **elsewhere)
    no_model = await alone.cli("worker", ".", **elsewhere, RETINUE_CLICKHOUSE_URL="http://127.0.0.1:9")
    assert (no_ledger.returncode, no_model.returncode) == (2, 2)
    assert "RETINUE_CLICKHOUSE_URL" in no_ledger.stderr
    assert "RETINUE_MODEL" in no_model.stderr
    assert not alone.settings.home.exists()

import shutil
import socket
import subprocess
import sys
from datetime import UTC, datetime

import orjson
from rig import until
from served import Served, installed

ALERT = {
    "labels": {"alertname": "ServiceDown", "instance": "here"},
    "startsAt": "2026-01-01T00:00:00.123456789Z",
}


async def test_a_repeated_alert_starts_one_patrol_and_its_end_withdraws_the_approval(alone, model):
    rig, program = alone, installed("prometheus-alertmanager", "alertmanager")
    patrol = shutil.copytree("examples/patrol", rig.folder / "patrol", ignore=shutil.ignore_patterns(".demo"))
    subprocess.run([sys.executable, patrol / "demo.py", "break"], check=True)  # noqa: ASYNC221
    rig.callback(subprocess.run, [sys.executable, patrol / "demo.py", "stop"])
    model.script("dispatcher", {"probe": "logs"})
    model.script("inspector", lambda asked: {"evidence": orjson.loads(asked.input)["evidence"][0]})
    model.script("diagnostician", {"runbook": "The service has crashed", "confidence": 0.9})
    await rig.enter_async_context(rig.client.worker(model.serving(rig.client.load(patrol))))
    served = await Served.start(rig)

    hook = {
        "url": f"{served.url}/api/alerts",
        "http_config": {"authorization": {"credentials": await served.token("operator")}},
    }
    route = {"receiver": "r", "group_wait": "0s", "group_interval": "300ms", "repeat_interval": "300ms"}
    (config := rig.folder / "alertmanager.yml").write_bytes(
        orjson.dumps({"route": route, "receivers": [{"name": "r", "webhook_configs": [hook]}]})
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = [
        f"--config.file={config}",
        f"--storage.path={rig.folder / 'alerts'}",
        f"--web.listen-address={address}",
        "--cluster.listen-address=",
    ]
    manager = subprocess.Popen([program, *options], stderr=(log := rig.folder / "alertmanager.log").open("w"))  # noqa: ASYNC220
    rig.callback(lambda: (manager.kill(), manager.wait()))
    await until(lambda: "Listening on" in log.read_text())

    async def has_repeated():
        async with served.http.get(f"http://{address}/metrics") as reply:
            line = next(
                it
                for it in (await reply.text()).splitlines()
                if it.startswith('alertmanager_notifications_total{integration="webhook"')
            )
        return int(line.split()[-1]) >= 5

    await served.http.post(f"http://{address}/api/v2/alerts", json=[ALERT])
    await until(has_repeated)
    [hold] = await until(rig.client.holds)
    await served.http.post(
        f"http://{address}/api/v2/alerts", json=[ALERT | {"endsAt": datetime.now(UTC).isoformat()}]
    )
    assert (await (await rig.client.task(hold.trace_id)).result()).status == "cancelled"
    assert await rig.client.sql("SELECT decision FROM holds") == [{"decision": "cancelled"}]
    assert len(await rig.client.tasks()) == 1


async def test_each_firing_is_published_once_and_an_outage_asks_for_a_retry(alone):
    served = await Served.start(alone)
    token = await served.token("operator")

    async def sent(*alerts):
        return await served.ask("POST", "/api/alerts", token, json={"status": "firing", "alerts": alerts})

    same = ALERT | {
        "startsAt": "2026-01-01T08:00:00.123+08:00",
        "EndsAt": "0001-01-01T00:00:00Z",
        "annotations": {"now": "95%"},
    }
    assert await sent(ALERT) == (200, {"published": 1, "repeated": 0})
    assert await sent(same, ALERT | {"status": "resolved"}, ALERT | {"startsAt": "0001-01-01T00:00:00Z"}) == (
        200,
        {"published": 2, "repeated": 1},
    )
    alone.client.services.home.stop("clickhouse")
    assert (await sent(ALERT))[0] == 200
    alone.client.services.home.stop("temporal")
    assert (await sent(ALERT))[0] == 503

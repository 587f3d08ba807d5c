import os
import subprocess

import orjson

from retinue.embedded.programs import program


def test_the_compose_file_is_valid_pinned_and_on_loopback():
    command = [program("docker-compose", "docker-compose"), "config", "--format", "json"]
    assert b"_PASSWORD" in subprocess.run(command, env={"PATH": os.defpath}, capture_output=True).stderr
    passwords = {"PATH": os.defpath, "POSTGRES_PASSWORD": "a", "CLICKHOUSE_PASSWORD": "b"}
    services = orjson.loads(subprocess.check_output(command, env=passwords))["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {"127.0.0.1"}
    assert all(service["image"].partition(":")[2][0].isdigit() for service in services if "image" in service)

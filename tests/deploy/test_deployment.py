import asyncio
import os
import re
import subprocess
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import orjson

from retinue.embedded.programs import program
from retinue.settings import Settings


def compose(**variables):
    command = [program("docker-compose", "docker-compose"), "config", "--format", "json"]
    return subprocess.run(command, env={"PATH": os.defpath} | variables, capture_output=True)


def composed_services():
    return orjson.loads(compose(POSTGRES_PASSWORD="a", CLICKHOUSE_PASSWORD="b").stdout)["services"]


def clickhouse_file(folder):
    """The one file that Compose mounts in a folder of the server's configuration."""
    [file] = [
        volume["source"]
        for volume in composed_services()["clickhouse"]["volumes"]
        if re.fullmatch(rf"/etc/clickhouse-server/{folder}/\w+\.xml", volume["target"])
    ]
    return ElementTree.parse(file).getroot()


def test_the_compose_file_is_valid_pinned_and_on_loopback():
    assert b"_PASSWORD" in compose().stderr
    services = composed_services().values()
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {"127.0.0.1"}
    assert all(service["image"].partition(":")[2][0].isdigit() for service in services if "image" in service)


async def test_composes_clickhouse_has_the_embedded_caps_and_logs_no_query(rig):
    users = await asyncio.to_thread(clickhouse_file, "users.d")
    profile = {setting.tag: setting.text for setting in users.find("profiles/default")}
    embedded = await rig.client.sql(
        "SELECT name, value FROM system.settings WHERE name IN {names:Array(String)}",
        {"names": list(profile)},
    )
    assert {row["name"] for row in embedded} == set(profile)
    caps = {row["name"]: row["value"] for row in embedded if row["name"].startswith("max_")}
    assert set(caps) == {"max_execution_time", "max_memory_usage", "max_result_bytes"}
    assert (caps | {"log_queries": "0"}).items() <= profile.items()

    server = clickhouse_file("config.d")
    assert server.findtext("logger/level") == "warning"
    assert {table.tag for table in server.findall("*[@remove]")} == {"query_log", "text_log"}


def test_the_image_has_each_extra_that_a_worker_may_ask_for():
    extras = set(tomllib.loads(Path("pyproject.toml").read_text())["project"]["optional-dependencies"])
    source = "".join(file.read_text() for file in Path("retinue").rglob("*.py"))
    asked_for = set(re.findall(r"install the extra: retinue\[(\w+)]", source))
    installed = re.search(r'pip install .* "/src\[(.*)]"', Path("Dockerfile").read_text())
    assert installed and "otel" in asked_for <= set(installed[1].split(",")) <= extras


def test_the_oldest_clickhouse_is_the_same_in_the_manual_in_compose_and_in_ci():
    [oldest] = re.findall(r"\| ClickHouse \| ([\d.]+) or later", Path("docs/deployment.md").read_text())
    assert composed_services()["clickhouse"]["image"].endswith(f":{oldest}")
    assert f"OLDEST_CHDB := {oldest}." in Path("Makefile").read_text()
    assert "make test-oldest" in Path(".ci/run").read_text().splitlines()


def test_the_schema_script_reaches_postgres_and_prepares_both_databases(tmp_path):
    tool = tmp_path / "temporal-sql-tool"
    tool.write_text('#!/bin/sh\necho "$@"\n')
    tool.chmod(0o700)
    command = ["/bin/sh", "deploy/temporal-schema.sh"]
    calls = subprocess.check_output(command, env={"PATH": str(tmp_path)}, text=True).splitlines()
    assert all("--ep postgres --port 5432" in call for call in calls)
    assert [call.partition("--db ")[2].split()[:2] for call in calls] == [
        [database, action]
        for database in ("temporal", "temporal_visibility")
        for action in ("create", "setup-schema", "update-schema")
    ]


def test_a_key_may_hold_spaces(monkeypatch):
    monkeypatch.setenv("RETINUE_LEDGER_KEY", "a long new passphrase, the-old-key,\n")
    assert Settings.from_environment().ledger_keys == ("a long new passphrase", "the-old-key")

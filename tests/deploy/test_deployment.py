import os
import subprocess

import orjson

from retinue.embedded.programs import program
from retinue.settings import Settings


def test_the_compose_file_is_valid_pinned_and_on_loopback():
    command = [program("docker-compose", "docker-compose"), "config", "--format", "json"]
    assert b"_PASSWORD" in subprocess.run(command, env={"PATH": os.defpath}, capture_output=True).stderr
    passwords = {"PATH": os.defpath, "POSTGRES_PASSWORD": "a", "CLICKHOUSE_PASSWORD": "b"}
    services = orjson.loads(subprocess.check_output(command, env=passwords))["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {"127.0.0.1"}
    assert all(service["image"].partition(":")[2][0].isdigit() for service in services if "image" in service)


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

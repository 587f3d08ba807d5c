"""Temporal's development server, with its UI, on a SQLite file."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from retinue.embedded.home import HOST, Record, Service, is_listening, plain_environment
from retinue.embedded.programs import program

RETENTION = "30d"

# These shorten the time between a workflow's steps.
_TUNING = (
    "system.enableActivityEagerExecution=true",
    "history.transferProcessorMaxPollRPS=1000",
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
    "limit.maxIDLength=255",  # As on PostgreSQL.
)


@dataclass(frozen=True)
class Temporal(Service):
    name = "temporal"
    title = "Temporal"
    usual_ports = (7233, 8233)

    dynamic_config: tuple[str, ...] = ()

    def program(self) -> list[str]:
        return [str(program("temporal", "temporalio-cli 1.7.*"))]

    def arguments(self, record: Record, folder: Path) -> tuple[list[str], dict[str, str]]:
        port, ui_port = map(str, record.ports)
        arguments = ["server", "start-dev", "--ip", HOST, "--port", port, "--ui-port", ui_port]
        arguments += ["--db-filename", str(folder / "temporal.db"), "--log-level", "error"]
        arguments += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=FULL"]
        for setting in (*_TUNING, *self.dynamic_config):
            arguments += ["--dynamic-config-value", setting]
        cores = {name: os.environ[name] for name in ("GOMAXPROCS",) if name in os.environ}
        # Less frequent garbage collection uses more memory and less CPU.
        return arguments, {"HOME": str(folder), "GOGC": "400"} | cores

    def is_ready(self, record: Record) -> bool:
        """Whether the server is up, and has accepted a retention of closed workflows longer than its default day."""
        if not all(map(is_listening, record.ports)):
            return False
        command = [*self.program(), "operator", "namespace", "update", "--namespace", "default"]
        command += ["--retention", RETENTION, "--address", address(record), "--disable-config-file"]
        return (
            subprocess.run(command, env=plain_environment(), capture_output=True, timeout=30).returncode == 0
        )


def address(record: Record) -> str:
    return f"{HOST}:{record.ports[0]}"


def ui(record: Record) -> str:
    return f"http://{HOST}:{record.ports[1]}"

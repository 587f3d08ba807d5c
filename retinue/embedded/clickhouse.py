"""ClickHouse's own engine, from chdb, in a process of its own."""

import sys
from pathlib import Path

from retinue.embedded.home import HOST, Record, Service, is_listening

OWNER = "retinue"
READER = "reader"


class ClickHouse(Service):
    name = "clickhouse"
    title = "ClickHouse"
    usual_ports = (8123,)

    def program(self) -> list[str]:
        return [sys.executable, "-m", "retinue.embedded.clickhouse_http"]

    def arguments(self, record: Record, folder: Path) -> tuple[list[str], dict[str, str]]:
        passwords = {"OWNER_PASSWORD": record.password, "READER_PASSWORD": record.reader_password}
        return [str(record.ports[0]), str(folder / "data")], passwords

    def is_ready(self, record: Record) -> bool:
        return is_listening(record.ports[0])


def url(record: Record, *, read_only: bool = False) -> str:
    credential = f"{READER}:{record.reader_password}" if read_only else f"{OWNER}:{record.password}"
    return f"http://{credential}@{HOST}:{record.ports[0]}"

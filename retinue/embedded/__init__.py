"""Starts Temporal, ClickHouse and the local model on this machine, on loopback, in the background."""

from retinue.embedded.clickhouse import ClickHouse
from retinue.embedded.ollama import Ollama
from retinue.embedded.temporal import Temporal

SERVICES = (Temporal, ClickHouse, Ollama)

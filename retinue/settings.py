"""The settings that come from the environment."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import platformdirs


@dataclass(frozen=True)
class Settings:
    home: Path
    temporal_address: str | None = None
    temporal_ui: str | None = None
    clickhouse_url: str | None = None
    model: str | None = None
    ledger_keys: tuple[str, ...] = field(default=(), repr=False)
    """The first signs events, and any verifies them."""
    payload_keys: tuple[str, ...] = field(default=(), repr=False)
    """The first encrypts what Temporal keeps, and any decrypts it."""
    retention: float | None = None
    """For how many seconds the ledger keeps the bodies of messages."""
    console_url: str | None = None
    console_key: str | None = field(default=None, repr=False)
    metrics: str | None = None
    """The `host:port` at which this process serves Prometheus metrics."""

    @classmethod
    def from_environment(cls) -> Self:
        home = os.environ.get("RETINUE_HOME") or platformdirs.user_data_dir("retinue")
        return cls(
            home=Path(home).expanduser().resolve(),
            temporal_address=os.environ.get("TEMPORAL_ADDRESS") or None,
            temporal_ui=os.environ.get("RETINUE_TEMPORAL_UI") or None,
            clickhouse_url=os.environ.get("RETINUE_CLICKHOUSE_URL") or None,
            model=os.environ.get("RETINUE_MODEL") or None,
            ledger_keys=_keys("RETINUE_LEDGER_KEY"),
            payload_keys=_keys("RETINUE_PAYLOAD_KEY"),
            console_url=os.environ.get("RETINUE_CONSOLE_URL") or None,
            console_key=os.environ.get("RETINUE_CONSOLE_KEY") or None,
            retention=_retention(os.environ.get("RETINUE_RETENTION")),
        )

    @property
    def deployed(self) -> bool:
        """Whether Temporal is external.

        If so, this machine starts no service, and runs a worker only when asked.
        """
        return self.temporal_address is not None


def _keys(variable: str) -> tuple[str, ...]:
    """The keys in a variable. Only commas separate them, so a passphrase with spaces is one key."""
    return tuple(filter(None, map(str.strip, os.environ.get(variable, "").split(","))))


def _retention(text: str | None) -> float | None:
    if not text:
        return None
    from retinue.schemas.base import retention

    return retention(text)


def downloads() -> Path:
    """The folder of downloaded programs and models, which all of a user's homes share."""
    return platformdirs.user_cache_path("retinue", ensure_exists=True)

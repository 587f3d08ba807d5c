"""Signals, which bring a task data from outside, and the waits for one or for a time."""

from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import Field

from retinue.schemas.base import Frozen, Section, omitted
from retinue.schemas.bus import Key, Topic
from retinue.schemas.errors import Failure
from retinue.schemas.limits import INLINE_BYTES, in_units
from retinue.schemas.secrets import Secrets
from retinue.schemas.values.value import digest, encode_given

WAITS_MEMO = "waits"
"""A task's waits are in a memo of its workflow, so showing them needs neither ClickHouse nor a worker."""

ENGINE_SIGNALS = (
    "allowance",
    "end",
    "late_outcome",
    "message",
    "nudge",
    "recall",
    "relay",
    "signal",
    "statement",
)
"""The names of the `Task` workflow's own Temporal signals."""

SLEEP_TOOL, WAIT_TOOL = "task.sleep", "task.wait_for"


class Signal(Section):
    """The argument of the update `signal`."""

    name: Topic
    data: Any = None
    id: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Signals with one id are taken once. With no id, that goes for signals with the same data."""
    key: Key | None = None
    """Only a step with this key may take the signal."""
    secrets: Secrets | None = omitted(None)
    """The secrets of the task that published it."""

    @property
    def identity(self) -> str:
        return digest(self.name, self.key, self.id, None if self.id else self.data)[:16]

    def within_limits(self) -> Self:
        if len(encode_given(self.data)) > INLINE_BYTES:
            raise Failure(
                "too_large", f"the signal's data is over {in_units(INLINE_BYTES)}, which is the limit"
            )
        return self


class SignalReceipt(Frozen):
    duplicate: bool = False
    """The task has had this signal before, so nothing has changed."""


class Wait(Frozen):
    """A step that waits for a signal, or sleeps."""

    wait_id: str
    step: str
    signal: str = ""
    """Empty for a sleep."""
    key: str | None = None
    since: datetime
    until: datetime | None

    def takes(self, signal: Signal) -> bool:
        return signal.name == self.signal and signal.key in (None, self.key)

    def __str__(self) -> str:
        until = f"{self.until:%Y-%m-%d %H:%M:%S} UTC" if self.until else ""
        if not self.signal:
            return f"the time {until}"
        key = "" if self.key is None else f" with the key `{self.key}`"
        return f"the signal `{self.signal}`{key}" + (until and f", until {until}")


class Pending(Frozen):
    """A signal that a task has accepted, and no step has taken."""

    signal: Signal
    for_wait: str = ""
    """While this wait lasts, no other may take the signal."""
    is_relayed: bool = False
    """The parent has passed it down, and takes it back if no step has used it."""

"""What passes between the bus's mailboxes and those who wait for a key, or publish with one."""

from datetime import datetime

from pydantic import Field

from retinue.schemas.base import Frozen, Mutable
from retinue.schemas.payloads.calls import Request
from retinue.schemas.signal import Signal
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import digest

MAILBOX_TYPE = "Mailbox"


class Waiter(Frozen):
    trace_id: str
    team: str
    schemas: list[JsonSchema]
    has_secrets: bool


class Kept(Frozen):
    signal: Signal
    until: datetime
    claimed_by: str = ""
    """The task that has been told of it. The message stays until that task confirms, since a reply can be lost."""


class Mail(Mutable):
    waiters: dict[str, Waiter] = Field(default_factory=dict)
    """By the id of the wait."""
    kept: dict[str, Kept] = Field(default_factory=dict)
    """By the identity of the signal, the oldest first."""
    refusal: str = ""
    """In a reply, why the change was not made."""


class ChangeMailbox(Request):
    """None removes an entry. One who adds a waiter is told what is kept, and one who adds a signal who waits."""

    activity = "change_mailbox"

    mailbox: str
    waiters: dict[str, Waiter | None] = Field(default_factory=dict)
    kept: dict[str, Kept | None] = Field(default_factory=dict)


def mailbox_id(tenant: str, topic: str, key: str) -> str:
    return f"retinue-mailbox-{digest(tenant, topic, key)[:32]}"

"""One entry of the ledger, and the hashes that chain it to the one before."""

import hashlib
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, Self

import orjson

from retinue.schemas.base import Frozen
from retinue.schemas.values.value import digest, encode

EventKind = Literal[
    "task_started",
    "task_reset",
    "revision_changed",
    "definition_changed",
    "task_ended",
    "team_started",
    "team_ended",
    "team_returned",
    "round_started",
    "round_ended",
    "anchor",
    "action",
    "waiting",
    "wait_ended",
    "signal",
    "step_started",
    "step_skipped",
    "step_ended",
    "decision",
    "model_call",
    "compaction",
    "answer_refused",
    "verdict",
    "review_draw",
    "tool_started",
    "tool_call",
    "tool_reused",
    "tool_skipped",
    "undo",
    "cache_hit",
    "hold_opened",
    "hold_escalated",
    "hold_closed",
    "attribution",
    "breaker_tripped",
    "order",
    "top_up",
    "recovery",
    "notice",
    "delivery",
    "warning",
    "feedback",
    "expiry",
    "chain_ended",
]

EVENT_NAME_LENGTH = 16

_MAY_SEAL = ("notice", "delivery", "order", "top_up", "recovery", "feedback", "expiry", "chain_ended")


def name_of(text: str) -> str:
    """How one payload refers to a text that another holds."""
    return hashlib.sha256(text.encode()).hexdigest()[:10]


class Event(Frozen):
    """A row of `event_log`.

    `facts` and `payload` are JSON. Facts are what audit and cost need. The payload is the body of a
    message; the chain covers it only through a salted hash, so it can be erased without breaking
    the chain or leaving something to guess against.
    """

    format: int = 1
    trace_id: str
    task_id: str
    team: str
    tenant: str
    chain_id: str
    seq: int
    at: datetime
    kind: EventKind
    step: str
    path: str
    agent: str
    facts: str
    payload: str
    salt: str
    prev_hash: str
    payload_hash: str = ""
    hash: str = ""

    @property
    def carried_bytes(self) -> int:
        """About how much it adds to a payload, where its JSON is escaped once more."""
        return len(encode([self.facts, self.payload, self.trace_id, self.tenant, self.path])) + 800

    @property
    def name(self) -> str:
        """How a later payload refers to it."""
        return self.hash[:EVENT_NAME_LENGTH]

    @property
    def is_seal(self) -> bool:
        """It ends its chain, so a chain without one has been cut off."""
        if self.kind in _MAY_SEAL:
            # `verify` also reads rows that were tampered with, whose facts may be anything.
            with suppress(orjson.JSONDecodeError, AttributeError):
                return orjson.loads(self.facts).get("last") is True
        return self.kind in ("task_ended", "team_ended")

    def hashed(self) -> Self:
        """This event with `payload_hash` and `hash` computed."""
        payload_hash = self.own_payload_hash()
        return self.model_copy(update={"payload_hash": payload_hash, "hash": self.own_hash(payload_hash)})

    def own_payload_hash(self) -> str:
        return hashlib.sha256((self.salt + self.payload).encode()).hexdigest()

    def own_hash(self, payload_hash: str | None = None) -> str:
        at = self.at.astimezone(UTC).isoformat(" ", "microseconds").removesuffix("+00:00")
        return digest(
            *(self.format, self.trace_id, self.task_id, self.team, self.tenant, self.chain_id, self.seq),
            *(at, self.kind, self.step, self.path, self.agent, self.facts),
            *(payload_hash or self.payload_hash, self.prev_hash),
        )

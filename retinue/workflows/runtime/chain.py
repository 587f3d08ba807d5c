"""Numbers a task's events and chains their hashes, so that a replay gives the same ones."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from pydantic import Field

from retinue.schemas.base import Mutable, stored_as
from retinue.schemas.ledger.event import Event, EventKind
from retinue.schemas.ledger.facts import Facts, TaskReset
from retinue.schemas.values.value import canonical, digest
from retinue.workflows.policy.masking import Masker

_UNCONFIRMED_BATCHES = 64
_QUOTING_FACTS = ("arguments", "asked", "context", "detail", "error", "message", "note", "reason", "why")
# The engine's own words, and texts that were masked before they were named.
_NEVER_MASKED = ("status", "trace_id", "prompt", "texts", "said", "text")


class Chain(Mutable):
    trace_id: str
    task_id: str
    team: str
    tenant: str
    chain_id: str
    secret: str
    secrets: Masker = Field(default_factory=Masker)
    seq: int = 0
    head: str = ""
    outbox: list[Event] = Field(default_factory=list)
    """The events that have not been sent to a worker yet, or have to be sent again."""
    unconfirmed: dict[str, list[Event]] = stored_as("rides", {})
    """Unconfirmed batches: events that a worker had not yet inserted when its call ended.

    The key is the hash of a batch's last event.
    """

    def append(
        self,
        kind: EventKind,
        at: datetime,
        facts: Facts,
        payload: dict[str, Any] | None = None,
        *,
        step: str = "",
        path: str = "",
        agent: str = "",
    ) -> Event:
        shown: Mapping[str, Any] = facts
        if secrets := self.secrets:
            secrets.learn_marked([facts.get("arguments"), *(payload or {}).values()])
            shown = {
                key: secrets.masked(fact) if key in _QUOTING_FACTS else fact for key, fact in facts.items()
            }
            payload = payload and {
                key: part if key in _NEVER_MASKED else secrets.masked(part) for key, part in payload.items()
            }
        self.seq += 1
        event = Event(
            trace_id=self.trace_id,
            task_id=self.task_id,
            team=self.team,
            tenant=self.tenant,
            chain_id=self.chain_id,
            seq=self.seq,
            at=at,
            kind=kind,
            step=step,
            path=path,
            agent=agent,
            facts=canonical(shown).decode(),
            payload="" if payload is None else canonical(payload).decode(),
            salt=digest(self.secret, self.chain_id, self.seq)[:32],
            prev_hash=self.head,
        ).hashed()
        self.head = event.hash
        self.outbox.append(event)
        return event

    def branch(self, chain_id: str, at: datetime) -> None:
        """Start a new chain after a reset. The old chain may have gone further, and is left unchanged."""
        origin = TaskReset(from_chain_id=self.chain_id, from_seq=self.seq)
        self.chain_id, self.seq = chain_id, 0
        self.append("task_reset", at, origin)

    def beside(self, name: str) -> "Chain":
        """A new chain of the same task, for a workflow that may outlive it. That workflow sets its id."""
        ids = self.model_dump(include={"trace_id", "task_id", "team", "tenant"})
        return Chain(**ids, chain_id="", secret=digest(self.secret, name), secrets=self.secrets)

    def take(self, limit_bytes: int) -> list[Event]:
        """Remove and return the oldest events of the outbox that fit in `limit_bytes`."""
        count = 0
        for event in self.outbox:
            limit_bytes -= event.carried_bytes
            if limit_bytes < 0:
                break
            count += 1
        taken, self.outbox = self.outbox[:count], self.outbox[count:]
        return taken

    def note_batch(self, events: list[Event], awaited: list[str], delivered: list[int]) -> None:
        names = [*awaited, *(event.hash for event in events[-1:])]
        if events:
            self.unconfirmed[events[-1].hash] = events
        for index in delivered:
            self.unconfirmed.pop(names[index], None)
        self.put_back(keep=_UNCONFIRMED_BATCHES)

    def put_back(self, keep: int = 0) -> None:
        """Move all but the newest `keep` unconfirmed batches back to the outbox, to be sent again."""
        names = list(self.unconfirmed)[: max(len(self.unconfirmed) - keep, 0)]
        self.outbox[:0] = [event for name in names for event in self.unconfirmed.pop(name)]

"""The write journal: what a task has changed, is changing, or may have changed."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import Field

from retinue.schemas.base import Mutable, omitted
from retinue.schemas.payloads.calls import ToolReply
from retinue.schemas.payloads.child_protocol import ChildResult
from retinue.schemas.payloads.effects import Effects
from retinue.schemas.payloads.journal import MAY_HAVE_ACTED, Found, JournalPage, Write, Writes, WriteSummary
from retinue.schemas.team_file.definition import Definition, ToolSpec
from retinue.schemas.undo import GONE, UndoOutcome
from retinue.schemas.values.value import digest


@dataclass(frozen=True)
class Work:
    """A piece of work whose writes are looked up together: a turn, a subtask, a supervisor's step, the flow."""

    name: str
    began_at: datetime | None = None
    listed: list[WriteSummary] | None = None
    """Engine revision 1 has no entries in the journal. It keeps this list for each piece of work instead."""


class PendingCall(Mutable):
    """A call in flight, as the ledger would have it if the workflow were terminated now."""

    step: str
    path: str
    agent: str
    facts: Any
    """`ModelCalled` or `ToolCalled`. They are stored as they are, since validation could convert one."""


class UnconfirmedWrite(PendingCall):
    """An attempt at a `write` or an `idempotent` call whose outcome is not known yet."""

    tool: str
    sub_team: str = omitted("")
    """Set if the call undoes a write of this sub-team, which has the tool."""
    recorded: bool = False
    """True once the attempt has returned and is recorded in the ledger as `in_doubt`."""
    retried: bool = False
    resolved: bool = omitted(False)
    """A person has said that it acted."""
    is_awaited: bool = omitted(False)
    """Its call has not ended, and would still take its result."""
    outcome: ToolReply | None = None

    def tool_in(self, definition: Definition) -> ToolSpec | None:
        """A conversation keeps a tool that a deploy has removed among its top team's, even a sub-team's."""
        owner = definition.member(self.sub_team) or definition
        return owner.tools.get(self.tool) or definition.tools.get(self.tool)

    def note_decision(self, decision: str) -> None:
        self.retried, self.resolved = decision == "retry", decision == "resolve"


class Journal(Mutable):
    """A call's entry is in `open` while the call lasts. It then joins `ended`, unless the call did nothing."""

    open: dict[str, Write] = Field(default_factory=dict)
    """By the path of the step, which makes one write at a time."""
    ended: Writes = Field(default_factory=Writes)
    carried_bytes: int = 0
    """The size of the entries in `ended` that are not stored yet."""
    inherited: Writes = Field(default_factory=Writes)
    """In a child, the parent's entries for the work that the child takes over."""
    unconfirmed: dict[str, UnconfirmedWrite] = Field(default_factory=dict)
    """By the id of the attempt. One stays here after a person has had the call retried."""
    late: dict[str, UnconfirmedWrite] = omitted({})
    """The attempts whose worker may still have to tell people of the outcome, or to put it in the ledger."""
    late_results: dict[str, ToolReply] = omitted({})
    """By path, the result of an attempt that was given up, which its call takes in place of trying again."""
    effects: Effects = Field(default_factory=Effects)
    """The tools that have acted, or may have, over the whole task."""
    undone: dict[str, UndoOutcome] = omitted({})
    """By a write's identity, what became of it after its work had failed. It also has the keys that are retired."""
    sharers: dict[str, list[str]] = omitted({})
    """By idempotency key, the identities of the calls that share one effect, also in earlier rounds."""
    late_replies: dict[str, ToolReply] = omitted({})
    """By idempotency key, what the worker of a write that has an undo has reported since it was left in doubt."""

    def begin(self, write: Write) -> None:
        self.open[write.path] = write

    def close(self, path: str) -> None:
        if (write := self.open.pop(path)).outcome != "pending" and not write.is_undo:
            self._append([write])
            if write.shares_its_effect and write.outcome != "skipped":
                self.add_sharers({write.key: [write.identity]})
        self.late_results.pop(path, None)
        for id, attempt in list(self.unconfirmed.items()):
            if attempt.is_awaited and attempt.path == path:
                attempt.is_awaited = False
                # Whatever it still does, it does under the key of a call that has been made.
                if write.outcome == "done" and attempt.facts["effect"] == "idempotent":
                    del self.unconfirmed[id]

    def note_retry(self, key: str) -> None:
        """A write is tried again, so no earlier attempt can show that it has not acted."""
        for attempt in self.unconfirmed.values():
            attempt.retried |= attempt.facts["idempotency_key"] == key
        if (reply := self.late_replies.get(key)) and not reply.has_acted:
            del self.late_replies[key]

    def adopt(self, child: ChildResult, now: datetime) -> None:
        """Add the writes of a child that has ended."""
        self.ended.pages += [page.model_copy(update={"stored_at": now}) for page in child.journal.pages]
        self._append(child.journal.entries)
        self.effects.add(child.effects)
        self.undone |= child.undone
        self.add_sharers(child.sharers)

    def add_sharers(self, sharers: dict[str, list[str]]) -> None:
        for key, identities in sharers.items():
            self.sharers[key] = list(dict.fromkeys([*self.sharers.get(key, ()), *identities]))

    def is_shared(self, write: Write) -> bool:
        """Whether another call that stands has the same effect as this one."""
        others = (identity for identity in self.sharers.get(write.key, ()) if identity != write.identity)
        return any(self.undone.get(identity) not in GONE for identity in others)

    def retire_key(self, write: Write) -> None:
        if write.own_id:
            self.undone[write.key] = "undone"

    def take_over(self, writes: Writes, undone: dict[str, UndoOutcome]) -> None:
        """Begin with the entries of a task that has ended."""
        self.ended.pages, self.undone = writes.pages, undone
        self._append(writes.entries)

    def note_undo(self, write: Write, outcome: UndoOutcome) -> None:
        self.undone[write.identity] = outcome
        self.late_replies.pop(write.key, None)

    def as_it_stands(self, found: Found) -> Found:
        """Leave out the writes that were undone. One whose undo is in doubt is in doubt itself."""
        writes = [
            write.model_copy(update={"outcome": "in_doubt", "result": None, "told": MAY_HAVE_ACTED})
            if outcome == "undo_in_doubt"
            else write
            for write in found.writes
            if (outcome := self.undone.get(write.identity)) not in GONE
        ]
        return found.model_copy(update={"writes": writes})

    def fresh_key(self, key: str) -> str:
        """A service would answer the key of a write that was undone with that write's result, and do nothing."""
        while self.undone.get(key) == "undone":
            key = digest(key, "again")[:32]
        return key

    def oldest(self, limit_bytes: int) -> list[Write]:
        """The first entries of `ended` that are not stored, up to the one that reaches `limit_bytes`."""
        entries = []
        for write in self.ended.entries:
            entries.append(write)
            if (limit_bytes := limit_bytes - write.carried_bytes) <= 0:
                break
        return entries

    def note_stored(self, entries: list[Write], page: JournalPage) -> None:
        self.ended.pages.append(page)
        del self.ended.entries[: len(entries)]
        self.carried_bytes -= sum(write.carried_bytes for write in entries)

    def forget_ended(self) -> None:
        """Start afresh, as each round of a conversation does. The ledger keeps the earlier writes."""
        self.ended, self.carried_bytes = Writes(), 0

    def finish(self, effects: Effects) -> None:
        """Leave any further outcomes to the workers, since nothing may follow the task's last event."""
        self.late |= self.unconfirmed
        self.effects, self.unconfirmed = effects, {}

    def _append(self, entries: list[Write]) -> None:
        self.ended.entries += entries
        self.carried_bytes += sum(write.carried_bytes for write in entries)

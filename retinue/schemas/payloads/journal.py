"""The entries of a task's write journal, and how they are searched."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from retinue.schemas.base import Frozen, Mutable, omitted
from retinue.schemas.errors import clip
from retinue.schemas.secrets import MASKED, Secrets
from retinue.schemas.undo import UndoOutcome
from retinue.schemas.values.value import Value, as_text

Outcome = Literal["pending", "done", "in_doubt", "skipped"]

MOST_FOUND = 200
"""A search returns this many writes, and counts the rest."""

RESULT_NOT_KEPT = "It ran, and its result could not be kept."
MAY_HAVE_ACTED = "It may or may not have acted."


class WriteSummary(Frozen):
    """What a search finds of one write. Engine revision 1 kept only the first three fields."""

    signature: str
    call: str
    told: str
    """The start of the result, masked if the tool is sensitive."""
    declaration: str = omitted("")
    key: str = omitted("")
    path: str = omitted("")
    outcome: Outcome = omitted("done")
    result: Value | None = omitted(None)
    event: str = omitted("")
    identity: str = omitted("")
    """Set if the write has an undo."""
    correction: str = omitted("")

    @property
    def was_made(self) -> bool:
        return self.outcome in ("done", "skipped")


class Write(Mutable):
    """One call of a tool that changes something, with its whole arguments and result."""

    path: str
    tool: str
    signature: str
    """The same for any two calls of one tool that mean the same arguments."""
    declaration: str
    """A digest of the tool's declaration. Another team may have a different tool of the same name."""
    key: str
    """The idempotency key. A call that settles an earlier one's doubt has that one's key."""
    works: list[str]
    """The names of the pieces of work that the call is part of, such as a subtask and its supervisor's step."""
    arguments: Value
    began_at: datetime
    is_sensitive: bool = omitted(False)
    is_private: bool = omitted(False)
    """It has changed only memory that nobody else relies on."""
    outcome: Outcome = "pending"
    result: Value | None = None
    """None until the call is done, or if its result could not be kept."""
    excerpt: str = omitted("")
    """The start of a stored result."""
    event: str = omitted("")
    """The name of the `tool_call` event that holds the result."""
    correction: str = omitted("")
    """What an approver has changed in the arguments, as the agent is told it."""
    undo: str = omitted("")
    team: str = omitted("")
    """The team that has the tool and its undo."""
    is_undo: bool = omitted(False)
    own_id: str = omitted("")
    """Set if the key comes from an argument, since other entries may then have it too."""
    shares_its_effect: bool = omitted(False)
    """The other system takes all calls with this key for one, so only the last of them is undone."""

    @property
    def identity(self) -> str:
        """An entry that settles the doubt about an earlier one has that one's key, and is undone for both."""
        return self.own_id or self.key

    @property
    def carried_bytes(self) -> int:
        """About how much the entry adds to a payload."""
        values = self.arguments.carried_bytes + (self.result.carried_bytes if self.result else 0)
        return values + len("".join([self.path, self.tool, self.excerpt, *self.works]).encode()) + 300

    def summarize(self) -> WriteSummary:
        if self.result is not None:
            told = clip(self.excerpt or as_text(self.result.data), 700)
        else:
            told = RESULT_NOT_KEPT if self.outcome == "done" else MAY_HAVE_ACTED
        arguments = clip(as_text(self.arguments.shown), 300)
        return WriteSummary(
            signature=self.signature,
            call=f"{self.tool}({MASKED if self.is_sensitive else arguments})",
            told=MASKED if self.is_sensitive and self.outcome != "in_doubt" else told,
            declaration=self.declaration,
            key=self.key,
            path=self.path,
            outcome=self.outcome,
            result=self.result,
            event=self.event,
            identity=self.identity if self.undo else "",
            correction=self.correction,
        )


class JournalPage(Frozen):
    """A stored list of entries."""

    entries: Value
    stored_at: datetime
    """Work that began later has no entry in the page, so a search for that work skips it."""


class Writes(Mutable):
    """Entries of a journal. The older ones are in stored pages."""

    pages: list[JournalPage] = Field(default_factory=list)
    entries: list[Write] = Field(default_factory=list)


class Batch(Frozen):
    """The newest of some stored writes. Those that began at one moment come together."""

    writes: list[Write]
    has_more: bool


class Leftovers(Frozen):
    """All that it takes to undo a task that has ended."""

    of: str
    root: str
    """The `task_id` of the first original, if the task is a fork, and otherwise its own."""
    writes: Writes
    outcomes: dict[str, UndoOutcome]
    sharers: dict[str, list[str]]
    secrets: Secrets
    private: dict[str, Any] = omitted({})
    by: str = Field("user", min_length=1, max_length=200)


class Found(Frozen):
    """The oldest of the writes that match a search."""

    writes: list[WriteSummary] = Field(default_factory=list)
    more: int = 0
    """How many later ones match too."""

    def followed_by(self, later: Sequence[Write]) -> "Found":
        listed = later[: max(MOST_FOUND - len(self.writes), 0)]
        return Found(
            writes=[*self.writes, *(write.summarize() for write in listed)],
            more=self.more + len(later) - len(listed),
        )


def matching(entries: Iterable[Write], works: Iterable[str], signature: str | None = None) -> list[Write]:
    """The entries that are part of any of `works`, and that have the signature if one is given."""
    wanted = set(works)
    return [
        write
        for write in entries
        if signature in (None, write.signature) and not wanted.isdisjoint(write.works)
    ]


def newest_first(
    entries: Sequence[Write], paths: Sequence[str] | None, before: datetime | None
) -> list[Write]:
    """The entries that have changed the world, or may have, at or below any of `paths`."""
    prefixes = tuple(path + separator for path in paths or () for separator in "/[")
    chosen = [
        write
        for write in reversed(entries)
        if write.outcome != "skipped"
        and not write.is_private
        and (paths is None or f"{write.path}/".startswith(prefixes))
        and (before is None or write.began_at < before)
    ]
    return sorted(chosen, key=lambda write: write.began_at, reverse=True)

"""Looks up the writes that a piece of work has made, and moves the journal's older entries to the store."""

from collections.abc import Sequence

from temporalio import workflow

from retinue.schemas.errors import clip
from retinue.schemas.limits import KIB
from retinue.schemas.payloads.computations import FindWrites, StoreWrites
from retinue.schemas.payloads.journal import Found, JournalPage, Writes, matching
from retinue.schemas.undo import GONE
from retinue.schemas.values.value import Value
from retinue.workflows.calls import revision1
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope

# Within one workflow, the journal needs ClickHouse only beyond this, which is about a thousand small writes.
_CARRIED_BYTES = 512 * KIB
_PAGE_BYTES = 256 * KIB
# The entries that go from one workflow to another share a payload with much else.
_HANDED_OVER_BYTES = 64 * KIB


def select_writes(scope: Scope, works: Sequence[Work], signature: str | None = None) -> Writes:
    """The ended entries of these pieces of work, and the pages that may hold more of them."""
    journal = scope.state.journal
    pages = [
        page
        for page in [*journal.inherited.pages, *journal.ended.pages]
        if any(work.began_at is None or work.began_at <= page.stored_at for work in works)
    ]
    entries = [*journal.inherited.entries, *journal.ended.entries]
    return Writes(pages=pages, entries=matching(entries, (work.name for work in works), signature))


def has_writes(scope: Scope, work: Work) -> bool:
    """Whether the work has made a write, or may have in a stored page."""
    writes = select_writes(scope, [work])
    return bool(writes.pages or writes.entries or work.listed)


async def search(scope: Scope, writes: Writes, works: Sequence[Work], signature: str | None = None) -> Found:
    """Search what `select_writes` gave. That takes an activity only if it has pages."""
    found = Found()
    if writes.pages:
        request = FindWrites(
            pages=[page.entries for page in writes.pages],
            works=[work.name for work in works],
            signature=signature,
        )
        found = await scope.compute(request, Found, "look up earlier writes")
    journal = scope.state.journal
    standing = [write for write in writes.entries if journal.undone.get(write.identity) not in GONE]
    return journal.as_it_stands(found.followed_by(standing))


async def find_writes(scope: Scope, works: Sequence[Work], signature: str | None = None) -> Found:
    if scope.state.revision == 1:
        return Found(writes=revision1.writes_of(works))
    return await search(scope, select_writes(scope, works, signature), works, signature)


async def describe_writes(scope: Scope, works: Sequence[Work]) -> str:
    """List the writes already made, in a note for an agent that takes the work over."""
    found = await find_writes(scope, works)
    if scope.state.revision == 1:
        revision1.check_count(found.writes)
        lines = [f"- {write.call}: {write.told[:100]}" for write in found.writes]
    else:
        # `clip` marks the cut, so a secret that it cuts in two is still masked.
        lines = [f"- {write.call}: {clip(write.told, 100)}" for write in found.writes]
    if found.more:
        lines.append(f"- and {found.more:,} more. If you ask for one of them, you get its earlier result.")
    return "\n".join(["These calls have been made already. Do not repeat them:", *lines]) if lines else ""


async def spill_for_handover(scope: Scope) -> None:
    await spill_journal(scope, _HANDED_OVER_BYTES)


async def spill_journal(scope: Scope, limit_bytes: int | None = None) -> None:
    """Store the oldest entries until the rest are within the limit."""
    journal, spilling = scope.state.journal, scope.run.spilling
    while journal.carried_bytes > (limit_bytes or _CARRIED_BYTES):
        if id(journal) in spilling:
            # Other branches wait, or they could add entries faster than one can store them.
            await scope.wait(lambda: id(journal) not in spilling, is_stoppable=False)
            continue
        spilling.add(id(journal))
        try:
            entries = journal.oldest(_PAGE_BYTES)
            stored = await scope.compute(StoreWrites(entries=entries), Value, "store earlier writes")
            journal.note_stored(entries, JournalPage(entries=stored, stored_at=workflow.now()))
        finally:
            spilling.remove(id(journal))

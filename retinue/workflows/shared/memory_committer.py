"""Orders the writes to one shelf of memory, and resolves their conflicts. Its workflow type is `Registrar`.

The workflow keeps no state, since ClickHouse has every version. Temporal runs one workflow of an id at a
time, and that is the lock. So it ends when it is idle, and the next write starts another.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from retinue.schemas.limits import KIB
from retinue.schemas.memory import (
    COMMITTER_TYPE,
    Addition,
    Commit,
    CommitOutcome,
    DraftStatus,
    Head,
    Shelf,
    ShelfStatus,
    text_part,
)
from retinue.schemas.payloads.calls import Request
from retinue.schemas.payloads.memory_calls import AppendDrafts, SurveyDrafts
from retinue.workflows.runtime.scheduler import Result, Scheduler
from retinue.workflows.runtime.waiting import wait_until

_IDLE_SECONDS = 2
# The bus's workers replay a history for each of its workflow tasks.
_LONG_EVENTS = 120
_LONG_BYTES = 256 * KIB


@workflow.defn(name=COMMITTER_TYPE, sandboxed=False)
class MemoryCommitter:
    @workflow.init
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._turn = asyncio.Lock()
        self._is_open = True

    @workflow.run
    async def run(self, shelf: Shelf) -> None:
        with suppress(TimeoutError):
            while self._is_open:
                await wait_until(workflow.all_handlers_finished)
                await wait_until(lambda: self._turn.locked() or not self._is_open, timeout=_IDLE_SECONDS)
        self._is_open = False
        await wait_until(workflow.all_handlers_finished)

    @workflow.update
    async def commit(self, batches: list[str]) -> dict[str, list[CommitOutcome]]:
        shelf = self._shelf
        async with self._turn:
            survey = await _execute_with_retries(SurveyDrafts(shelf=shelf, batches=batches), ShelfStatus)
            outcomes, additions = decide_drafts(survey.standings)
            if additions:
                commit = Commit(number=survey.last_commit + 1, at=workflow.now(), additions=additions)
                await _execute_with_retries(
                    AppendDrafts(shelf=shelf, batches=batches, commit=commit), type(None)
                )
        info = workflow.info()
        if info.get_current_history_length() > _LONG_EVENTS or info.get_current_history_size() > _LONG_BYTES:
            self._is_open = False
        return outcomes

    @commit.validator
    def _refuse_when_ending(self, batches: list[str]) -> None:
        if not self._is_open:
            raise ApplicationError("this committer is ending", category=ApplicationErrorCategory.BENIGN)


async def _execute_with_retries(request: Request, result_type: type[Result]) -> Result:
    return await Scheduler(urgent=False).execute(
        request, result_type, seconds=86400, cancel_when=lambda: False
    )


def decide_drafts(standings: list[DraftStatus]) -> tuple[dict[str, list[CommitOutcome]], list[Addition]]:
    """Decide the outcome of each draft. Returns the outcomes by batch, and the versions to add."""
    heads: dict[str, Head] = {}
    outcomes, additions = defaultdict(list), []
    for draft in standings:
        head = heads.get(draft.slot, draft.head)
        outcome = _objection(draft, head)
        if outcome is None:
            # A retraction remembers which text it was about.
            digest = draft.digest if draft.state == "live" else head.digest
            heads[draft.slot] = Head(
                version=head.version + 1, entry=draft.entry, state=draft.state, digest=digest
            )
            additions.append(
                Addition(entry=draft.entry, version=head.version + 1, replaces=head.entry, digest=digest)
            )
        outcomes[draft.batch].append(outcome or CommitOutcome(outcome="stored", version=head.version + 1))
    return outcomes, additions


def _objection(draft: DraftStatus, head: Head) -> CommitOutcome | None:
    if draft.committed_as:
        return CommitOutcome(outcome="stored", version=draft.committed_as)
    if draft.state != "live":
        is_gone = not head.version or head.state in ("retracted", draft.state)
        return CommitOutcome(outcome="absent", version=head.version) if is_gone else None
    if head.state == "retracted" and text_part(head.digest) == text_part(draft.digest) and not draft.restores:
        return CommitOutcome(outcome="retracted", version=head.version)
    # Even if the texts are the same: of two that each add one to a count, the second has to hear of it.
    if draft.expects not in (None, head.version, head.version if head.state == "live" else 0):
        return CommitOutcome(outcome="conflict", version=head.version)
    if draft.expects is None and head.state == "live" and head.digest == draft.digest:
        return CommitOutcome(outcome="unchanged", version=head.version)
    return None

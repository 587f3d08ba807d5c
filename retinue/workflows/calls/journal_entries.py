"""Keeps the journal's entry for one call, from before its first attempt until it ends."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from temporalio import workflow

from retinue.schemas.payloads.calls import Fault, ToolReply
from retinue.schemas.payloads.journal import Write, matching
from retinue.schemas.team_file.definition import HUMAN_ASK
from retinue.workflows.calls import revision1
from retinue.workflows.calls.arguments import Arguments
from retinue.workflows.calls.earlier_writes import search, select_writes, spill_journal
from retinue.workflows.state.frames import Call
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope


@dataclass(frozen=True)
class OpenEntry:
    """Takes the news of a call. For a call that changes nothing, it has no `write` and keeps none of it."""

    scope: Scope
    call: Call
    write: Write | None = None

    def note_fault(self, fault: Fault) -> None:
        if self.write and self.write.outcome != "done" and fault.may_have_acted:
            self.write.outcome = "done" if fault.completed else "in_doubt"

    def note_nothing_done(self) -> None:
        if self.write:
            self.write.outcome = "pending"

    def note_result(self, reply: ToolReply | None) -> None:
        """The call has been made. Without a reply, its result could not be kept."""
        scope, write = self.scope, self.write
        if write is None:
            return
        write.outcome = "skipped" if scope.state.mode.skips(scope.definition.tools[write.tool]) else "done"
        if reply is not None:
            write.result, write.excerpt, write.event = reply.result, reply.excerpt, self.call.result_event
        if scope.state.revision == 1:
            revision1.add_to_lists(scope, write.summarize())


@asynccontextmanager
async def kept_for(scope: Scope, call: Call, arguments: Arguments) -> AsyncIterator[OpenEntry]:
    """Open the call's entry, and mark the call if it repeats a write that a person has to approve again."""
    journal = scope.state.journal
    if arguments.spec.effect == "read" or arguments.spec.name == HUMAN_ASK:
        yield OpenEntry(scope, call)
    elif scope.state.revision == 1:
        await revision1.look_up(scope, call, arguments)
        yield OpenEntry(scope, call, _new_write(scope, arguments, call.signature))
    else:
        if scope.path not in journal.open:
            await spill_journal(scope)
            await arguments.sign()
        try:
            if scope.path not in journal.open:
                await _open(scope, call, arguments)
            yield OpenEntry(scope, call, journal.open[scope.path])
        finally:
            journal.close(scope.path)


async def _open(scope: Scope, call: Call, arguments: Arguments) -> None:
    """Nothing is awaited between selecting and adding, so of two subtasks only the later sees the other."""
    journal = scope.state.journal
    works = _works_not_to_repeat(scope) if arguments.spec.effect == "write" else []
    earlier = select_writes(scope, works, arguments.signature)
    earlier.entries += matching(journal.open.values(), (work.name for work in works), arguments.signature)
    journal.begin(_new_write(scope, arguments, arguments.signature))
    found = await search(scope, earlier, works, arguments.signature)
    call.is_repeat |= bool(found.more) or any(write.path != scope.path for write in found.writes)


def _works_not_to_repeat(scope: Scope) -> list[Work]:
    """Earlier tries at a sub-team's work, and the other subtasks under one `approval` step.

    The approver was shown one such call, so the approval does not cover one for each subtask.
    """
    tries = scope.state.parent.earlier_tries if scope.state.parent else []
    return [*map(Work, tries), *([scope.plan] if scope.plan and scope.approval else ())]


def _new_write(scope: Scope, arguments: Arguments, signature: str) -> Write:
    return Write(
        path=scope.path,
        tool=arguments.spec.name,
        signature=signature,
        works=[work.name for work in scope.works],
        arguments=arguments.given,
        began_at=workflow.now(),
        is_sensitive=arguments.spec.sensitive,
    )

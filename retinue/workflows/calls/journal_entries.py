"""Keeps the journal's entry for one call, from before its first attempt until it ends."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from temporalio import workflow

from retinue.schemas.payloads.calls import Fault, ToolReply
from retinue.schemas.payloads.computations import Join
from retinue.schemas.payloads.journal import Found, Write, matching
from retinue.schemas.team_file.definition import HUMAN_ASK, ToolSpec, defaults_in
from retinue.schemas.values.value import Value, digest
from retinue.workflows.calls import revision1
from retinue.workflows.calls.arguments import Arguments
from retinue.workflows.calls.earlier_writes import search, select_writes, spill_journal
from retinue.workflows.policy.writes import declaration_of, precedent_of
from retinue.workflows.state.frames import Call
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import join_values


@dataclass(frozen=True)
class OpenEntry:
    """Records a call's outcome in its entry. A call that changes nothing has no entry, and so no `write`."""

    scope: Scope
    call: Call
    spec: ToolSpec
    write: Write | None = None

    async def note_arguments(self, arguments: Value) -> None:
        """An undo may take an argument that the call has left to its default."""
        if self.write is not None:
            defaults = Value.of(defaults_in(self.spec.parameters) if self.write.undo else {})
            self.write.arguments = (
                await join_values(self.scope, Join(mappings=[defaults, arguments])) if defaults else arguments
            )

    def key_for_attempt(self) -> str | None:
        """The entry's key. A call may have waited, for an approval say, while an earlier one with it was undone."""
        if self.write is None:
            return None
        if self.spec.key and not (self.call.attempts.made or self.call.may_have_acted):
            self.write.key = self.scope.state.journal.fresh_key(self.write.key)
        return self.write.key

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
        write.outcome = "skipped" if scope.state.mode.skips(self.spec) else "done"
        if reply is not None:
            write.result, write.excerpt, write.event = reply.result, reply.excerpt, self.call.result_event
        if scope.state.revision == 1:
            revision1.add_to_lists(scope, write.summarize())


@asynccontextmanager
async def open_entry(
    scope: Scope, call: Call, arguments: Arguments, key: str, taken_over: Sequence[Work], undo: str | None
) -> AsyncIterator[OpenEntry]:
    """Keep the call's entry open during the block, and note in `call` how it stands to earlier writes."""
    journal = scope.state.journal
    if arguments.spec.effect == "read" or arguments.spec.name == HUMAN_ASK:
        yield OpenEntry(scope, call, arguments.spec)
    elif scope.state.revision == 1:
        await revision1.look_up(scope, call, arguments)
        yield OpenEntry(scope, call, arguments.spec, _new_write(scope, arguments, call.signature, key, None))
    else:
        if is_new := scope.path not in journal.open:
            await spill_journal(scope)
            journal.begin(_new_write(scope, arguments, await arguments.sign(), key, undo))
        try:
            entry = OpenEntry(scope, call, arguments.spec, journal.open[scope.path])
            if is_new and not scope.is_undo:
                await _compare(scope, call, journal.open[scope.path], _others(scope, arguments, taken_over))
                await entry.note_arguments(arguments.given)
            yield entry
        finally:
            journal.close(scope.path)


def _others(scope: Scope, arguments: Arguments, taken_over: Sequence[Work]) -> list[Work]:
    """The pieces of work whose calls this one may not repeat without a person.

    Those are the earlier tries at this work, and the other subtasks under one `approval` step: the approver
    was shown one such write, and not one for each subtask.
    """
    if not arguments.spec.acts and arguments.spec.effect != "write":
        return []
    tries = scope.state.parent.earlier_tries if scope.state.parent else []
    shares_an_approval = scope.approval and arguments.spec.effect == "write"
    return [*taken_over, *map(Work, tries), *([scope.plan] if scope.plan and shares_an_approval else ())]


async def _compare(scope: Scope, call: Call, write: Write, others: list[Work]) -> None:
    if not others:
        return
    found, own = await _find_same_call(scope, write, others), Found()
    if any(other.outcome == "in_doubt" for other in found.writes):
        own = await _find_same_call(scope, write, [scope.state.flow_work, *scope.works])
    # The work of a supervisor's subtasks includes this turn's own calls, which the agent knows of.
    elsewhere = [other for other in found.writes if other.path != write.path]
    precedent = precedent_of(elsewhere, own.writes)
    call.is_repeat |= precedent.is_repeat
    if precedent.doubtful_key is not None:
        call.may_have_acted, write.key = True, precedent.doubtful_key


async def _find_same_call(scope: Scope, write: Write, works: list[Work]) -> Found:
    """The same call in these pieces of work, including calls under way.

    Nothing is awaited between opening an entry and selecting, so of two subtasks only the later sees the other.
    """
    selected = select_writes(scope, works, write.signature)
    under_way = [other for other in scope.state.journal.open.values() if other is not write]
    selected.entries += matching(under_way, (work.name for work in works), write.signature)
    return await search(scope, selected, works, write.signature)


def _new_write(scope: Scope, arguments: Arguments, signature: str, key: str, undo: str | None) -> Write:
    spec, chain = arguments.spec, scope.state.chain
    return Write(
        path=scope.path,
        tool=arguments.spec.name,
        signature=signature,
        declaration=declaration_of(arguments.spec),
        key=key,
        works=[work.name for work in scope.works],
        arguments=arguments.given,
        began_at=workflow.now(),
        is_sensitive=spec.sensitive,
        is_private=not spec.acts,
        undo=undo or "",
        team=chain.team if undo else "",
        is_undo=scope.is_undo,
        own_id=digest(key, chain.task_id, scope.path, chain.seq)[:32] if spec.key else "",
        shares_its_effect=bool(undo and spec.key) and spec.effect == "idempotent",
    )

"""How engine revision 1 remembers writes: in short lists, one for each piece of work.

Nothing here may change, since the histories of the tasks that release 0.1.0 started have to replay.
"""

from collections.abc import Iterable, Sequence

from retinue.schemas.errors import Failure
from retinue.schemas.payloads.journal import WriteSummary
from retinue.transcripts import wording
from retinue.workflows.calls.arguments import Arguments
from retinue.workflows.state.frames import Call, Supervision
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope

MOST_WRITES = 200


async def look_up(scope: Scope, call: Call, arguments: Arguments) -> None:
    """Sign a call if any list is to have it, and mark it if an earlier try at a sub-team's work made it."""
    if not call.signature and any(work.listed is not None for work in scope.works):
        call.signature = await arguments.sign()
    if (parent := scope.state.parent) and arguments.spec.effect == "write":
        call.is_repeat |= call.signature in parent.made


def add_to_lists(scope: Scope, write: WriteSummary) -> None:
    """A list grows to one past the limit, which marks it as incomplete."""
    short = WriteSummary(signature=write.signature, call=write.call, told=write.told)
    for work in scope.works:
        if work.listed is not None and len(work.listed) <= MOST_WRITES:
            work.listed.append(short)


def writes_of(works: Iterable[Work]) -> list[WriteSummary]:
    """Several pieces of work may share one list, as the turns of a handoff do."""
    lists = {id(work.listed): work.listed or [] for work in works}
    return [write for listed in lists.values() for write in listed]


def check_count(writes: Sequence[WriteSummary]) -> None:
    if len(writes) > MOST_WRITES:
        message = f"the work cannot be handed on after more than {MOST_WRITES} writes, which is the limit"
        raise Failure("too_large", message)


def first_record(takes_over: Iterable[Work]) -> dict[str, list[str]]:
    """The `record` with which a turn begins."""
    record: dict[str, list[str]] = {}
    for write in writes_of(takes_over):
        record.setdefault(write.signature, []).append(wording.MADE_BY_ANOTHER + write.told)
    return record


def claim(scope: Scope, signature: str) -> bool:
    """Claim a write for this subtask. Returns whether another subtask of the supervisor asked for it first."""
    if scope.plan is None:
        return False
    [supervision] = [frame.progress for frame in scope.frames if isinstance(frame.progress, Supervision)]
    return supervision.claims.setdefault(signature, scope.path) != scope.path


def chain_of(attempt_id: str) -> str:
    """A state that release 0.1.0 stored has an attempt's chain only as the start of the attempt's id."""
    return attempt_id.rpartition(":")[0]

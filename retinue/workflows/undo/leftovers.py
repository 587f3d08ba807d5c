"""An operator's undo: what an ended task hands over, and how the task that undoes it ends."""

from retinue.schemas.errors import Failure
from retinue.schemas.payloads.journal import Leftovers, Writes
from retinue.schemas.undo import GONE, UndoOutcome
from retinue.schemas.values.value import NONE, Value
from retinue.workflows.state.frames import Call
from retinue.workflows.state.parts import Undoing
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.task_state import TaskState
from retinue.workflows.undo.undo import undo_all


def leftovers_of(state: TaskState) -> Leftovers | str:
    """The writes of a task that has ended or was terminated, or why it cannot be undone."""
    journal, id = state.journal, state.chain.trace_id
    if state.parent is not None:
        return f"this is a sub-team's part of `{id}`; undo that task"
    if state.conversation is not None:
        return f"`{id}` is a conversation, which cannot be undone as a whole"
    if state.revision == 1:
        return f"`{id}` was started by release 0.1.0, which kept no journal of its writes"
    under_way = [
        it.model_copy(update={"outcome": "in_doubt"}) for it in journal.open.values() if not it.is_undo
    ]
    begun: dict[str, UndoOutcome] = {
        id: "undo_in_doubt"
        for id, it in state.undoing.items()
        if it.call.attempts.made or it.call.may_have_acted
    }
    return Leftovers(
        of=id,
        root=state.mode.root or state.chain.task_id,
        writes=Writes(pages=journal.ended.pages, entries=[*journal.ended.entries, *under_way]),
        outcomes=journal.undone | begun,
        sharers=journal.sharers,
        secrets=state.chain.secrets,
        private=state.private,
    )


def take_over(state: TaskState, leftovers: Leftovers) -> None:
    """Whatever an earlier undo has left standing is tried again."""
    state.journal.take_over(
        leftovers.writes, {id: outcome for id, outcome in leftovers.outcomes.items() if outcome in GONE}
    )
    state.journal.add_sharers(leftovers.sharers)
    doubtful = (id for id, outcome in leftovers.outcomes.items() if outcome == "undo_in_doubt")
    state.undoing = {id: Undoing(call=Call(may_have_acted=True)) for id in doubtful}
    state.chain.secrets.adopt(leftovers.secrets)


async def undo_the_original(scope: Scope) -> Value:
    await undo_all(scope)
    if left := sum(outcome not in (*GONE, "no_undo") for outcome in scope.state.journal.undone.values()):
        raise Failure(
            "tool_error", f"not every write of `{scope.state.mode.undo_of}` was undone: {left} may stand"
        )
    return NONE

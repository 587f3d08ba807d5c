"""Passes a task's signals down to the sub-teams that wait for them."""

from collections.abc import Awaitable, Callable

from retinue.schemas.signal import Pending, Wait
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.children import Child
from retinue.workflows.state.scope import Scope
from retinue.workflows.waits import signals


async def relay_signals(
    scope: Scope, child: Child, send: Callable[[Pending], Awaitable[None]], has_ended: Callable[[], bool]
) -> None:
    """Give each of the child's waits one signal. Those that the child leaves unused come back when it ends."""
    given: dict[str, Pending] = {}

    def next_pair() -> tuple[Wait, Pending] | None:
        waits = (wait for wait in child.last.waits if wait.wait_id not in given)
        return next(((wait, it) for wait in waits if (it := signals.pending_for(scope.run, wait))), None)

    while not has_ended():
        if (pair := next_pair()) is None:
            await wait_until(lambda: has_ended() or next_pair() is not None)
            continue
        wait, pending = pair
        scope.state.signals.remove(pending)
        given[wait.wait_id] = pending
        await send(Pending(signal=pending.signal, for_wait=wait.wait_id, is_relayed=True))
    taken = child.last.ending.signals_taken if child.last.ending else []
    signals.note_taken(scope.state, [it for it in given.values() if it.signal.identity in taken])
    scope.state.signals[:0] = [it for it in given.values() if it.signal.identity not in taken]


def take_relayed(scope: Scope, pending: Pending) -> None:
    scope.state.signals.append(pending)
    if pending.signal.secrets:
        scope.state.chain.secrets.adopt(pending.signal.secrets)

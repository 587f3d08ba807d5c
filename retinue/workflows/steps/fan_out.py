"""Runs branches side by side, for `parallel` and `for_each`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from retinue.schemas.envelope import Error
from retinue.schemas.errors import Failure, clip
from retinue.schemas.limits import BRANCHES_AT_ONCE
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.frames import Branch, FanOut
from retinue.workflows.state.scope import Scope, Stopped
from retinue.workflows.undo.undo import undo_part


@dataclass(frozen=True)
class Branches:
    count: int
    concurrency: int
    open: Callable[[int], Awaitable[Branch]]
    run: Callable[[Scope, int, Branch], Awaitable[None]]
    name: Callable[[int, Branch], str]
    """Gives the name under which a failed branch is reported."""
    paths: Callable[[int], list[str]]
    """Gives the paths at or below which a branch makes its writes."""


async def fan_out(scope: Scope, fan: FanOut, branches: Branches) -> None:
    """Run the branches. Returns or raises only after all have stopped, so that no call goes unrecorded."""
    run = scope.run
    inner = replace(scope, fan_outs=(*scope.fan_outs, fan))
    running: set[asyncio.Task[None]] = set()

    async def follow(index: int) -> None:
        branch = fan.open[index]
        try:
            if not branch.has_failed:
                await branches.run(inner, index, branch)
        except Stopped:
            pass
        except Exception as error:
            _note_failure(scope, fan, Failure.of(error), branches.name(index, branch))
            branch.has_failed = fan.error is None and scope.definition.has_undo
        if branch.has_failed:
            await undo_part(scope, branches.paths(index))
        del fan.open[index]
        run.branches -= 1

    def start(index: int) -> None:
        run.branches += 1
        task = asyncio.create_task(follow(index))
        running.add(task)
        task.add_done_callback(running.discard)

    def has_room() -> bool:
        # Each step may always run one branch, or nested steps could wait on one another for ever.
        return len(fan.open) < branches.concurrency and (not fan.open or run.branches < BRANCHES_AT_ONCE)

    for index in fan.open:
        start(index)
    try:
        while fan.started < branches.count:
            await inner.checkpoint(until=has_room)
            fan.open[fan.started] = await branches.open(fan.started)
            start(fan.started)
            fan.started += 1
    except Stopped:
        pass
    except Exception as error:
        fan.error = fan.error or Error.of(Failure.of(error))
    await wait_until(lambda: not fan.open)
    if fan.error is not None:
        raise Failure(fan.error.code, fan.error.message)
    if scope.stopped:
        raise Stopped


def _note_failure(scope: Scope, fan: FanOut, failure: Failure, name: str) -> None:
    if not failure.is_final and len(fan.failures) < fan.tolerate:
        fan.failures.append({"step": name, "code": failure.code, "message": clip(failure.message, 300)})
        scope.warn(f"`{name}` failed, which is tolerated: {failure.code}: {failure.message}")
    elif fan.error is None:
        fan.error = Error.of(failure)

"""`parallel` and `for_each`: what their branches start from, and how their results are joined."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from retinue.schemas.errors import Failure
from retinue.schemas.limits import FOR_EACH_ITEMS, KIB
from retinue.schemas.payloads.computations import Join, Page
from retinue.schemas.team_file.steps import (
    ForEachStep,
    ParallelStep,
    Step,
)
from retinue.schemas.values.value import NONE, Value, as_text
from retinue.teams.expressions.syntax import bare
from retinue.workflows.state.frames import Branch, FanOut, Frame, Track
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import check_size, evaluate, join_values, load_page, make_value
from retinue.workflows.steps.fan_out import Branches, fan_out

Follow = Callable[[Sequence[Step], Scope, Track], Awaitable[Value]]

_HELD_RESULT_BYTES = 256 * KIB


async def run_parallel(
    follow: Follow, step: ParallelStep, scope: Scope, frame: Frame, previous: Value
) -> Value:
    fan = frame.progress = frame.progress or FanOut(tolerate=step.tolerate)
    assert isinstance(fan, FanOut)

    async def open_branch(_index: int) -> Branch:
        return Branch(track=Track(previous=frame.args))

    async def run_branch(inner: Scope, index: int, branch: Branch) -> None:
        await follow(step.parallel[index], inner, branch.track)
        fan.approval = branch.track.approval or fan.approval

    def failed_step(index: int, branch: Branch) -> str:
        return step.parallel[index][branch.track.index].id

    def paths(index: int) -> list[str]:
        return [f"{scope.path}/{inner.id}" for inner in step.parallel[index]]

    count = len(step.parallel)
    await fan_out(scope, fan, Branches(count, count, open_branch, run_branch, failed_step, paths))
    fields = {member: scope.names.get(member, NONE) for member in step.members}
    if step.tolerate:
        fields["failures"] = await make_value(scope, fan.failures)
    return await join_values(scope, Join(fields=fields))


async def run_for_each(
    follow: Follow, step: ForEachStep, scope: Scope, frame: Frame, previous: Value
) -> Value:
    if frame.progress is None:
        frame.progress = FanOut(
            tolerate=step.tolerate,
            items=await evaluate(scope, step.for_each, args=frame.args, previous=previous),
        )
    fan = frame.progress
    assert isinstance(fan, FanOut)
    page = await load_page(scope, fan.items, fan.started)
    count = _count_of(step, page)

    async def open_branch(index: int) -> Branch:
        if fan.held_bytes > _HELD_RESULT_BYTES:
            await _spill(scope, fan)
        if not page.items:
            page.items.extend((await load_page(scope, fan.items, index)).items)
        item = page.items.pop(0)
        return Branch(track=Track(previous=item), names={"item": item})

    async def run_branch(inner: Scope, index: int, branch: Branch) -> None:
        result = NONE
        try:
            own = replace(inner.at(index), names=inner.names.new_child(branch.names), is_item=True)
            result = await follow(step.do, own, branch.track)
        finally:
            fan.results[str(index)] = result
            fan.held_bytes += result.carried_bytes
            fan.total_bytes += result.size_bytes

    def failed_item(index: int, _branch: Branch) -> str:
        return f"{step.id}[{index}]"

    def paths(index: int) -> list[str]:
        return [scope.at(index).path]

    await fan_out(scope, fan, Branches(count, step.concurrency, open_branch, run_branch, failed_item, paths))
    return await join_values(scope, Join(mappings=fan.spilled, fields=fan.results, as_list=True))


def _count_of(step: ForEachStep, page: Page) -> int:
    if page.total is None:
        raise Failure("expression_error", f"`for_each: {bare(as_text(step.for_each))}` does not give a list")
    if page.total > FOR_EACH_ITEMS:
        raise Failure(
            "too_large", f"`{step.id}` has {page.total:,} items, and the limit is {FOR_EACH_ITEMS:,}"
        )
    return page.total


async def _spill(scope: Scope, fan: FanOut) -> None:
    check_size(fan.total_bytes)
    # Branches go on adding results while these are being stored.
    taken = dict(fan.results)
    fan.spilled.append(await join_values(scope, Join(fields=taken)))
    for key, value in taken.items():
        del fan.results[key]
        fan.held_bytes -= value.carried_bytes

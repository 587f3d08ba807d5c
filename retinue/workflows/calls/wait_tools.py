"""Carries out an agent's call of `task.sleep` or `task.wait_for`."""

from typing import Any

from temporalio import workflow

from retinue.schemas.base import Mistake, moment, seconds
from retinue.schemas.bus import check_topic, key_of
from retinue.schemas.payloads.calls import Fault, ToolReply
from retinue.schemas.payloads.computations import Join
from retinue.schemas.signal import WAIT_TOOL
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.values.value import Value
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import join_values
from retinue.workflows.waits.waits import begin_wait, finish_wait, in_seconds


async def wait_as_asked(
    scope: Scope, spec: ToolSpec, arguments: dict[str, Any], most_seconds: float
) -> ToolReply:
    if scope.path not in scope.state.waits:
        try:
            _begin(scope, spec, arguments, most_seconds)
        except Mistake as mistake:
            return ToolReply(fault=Fault(kind="permanent", message=str(mistake), may_have_acted=False))
    data = await finish_wait(scope)
    # A model has no clock. The time also shows that a second wait like this one is no loop.
    fields = {"now": Value.of(workflow.now().isoformat(timespec="seconds"))}
    if spec.name == WAIT_TOOL:
        fields |= {"timed_out": Value.of(True)} if data is None else {"data": data}
    return ToolReply(result=await join_values(scope, Join(fields=fields)))


def _begin(scope: Scope, spec: ToolSpec, arguments: dict[str, Any], most_seconds: float) -> None:
    duration, until = arguments.get("timeout") or arguments.get("duration"), arguments.get("until")
    if spec.name != WAIT_TOOL and bool(duration) == bool(until):
        raise Mistake("it is not clear how long to sleep", "give either `duration` or `until`")
    end = moment(until) if until else in_seconds(seconds(duration) if duration else most_seconds)
    assert end is not None
    if (end - workflow.now()).total_seconds() > most_seconds:
        raise Mistake(f"you may wait for at most {most_seconds:,.0f} seconds at a time", "ask for less")
    signal = check_topic(arguments["signal"]) if spec.name == WAIT_TOOL else ""
    begin_wait(scope, end, signal, None if (key := arguments.get("key")) in (None, "") else key_of(key))

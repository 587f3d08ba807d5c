"""The steps `wait_for` and `sleep`."""

from datetime import datetime

from retinue.schemas.base import Mistake, moment
from retinue.schemas.bus import key_of
from retinue.schemas.errors import Failure
from retinue.schemas.team_file.steps import SleepStep, Until, WaitStep
from retinue.schemas.values.value import NONE, Value
from retinue.workflows.state.frames import Frame
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import evaluate
from retinue.workflows.waits.waits import begin_wait, finish_wait, in_seconds


async def wait_for(step: WaitStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    if scope.path not in scope.state.waits:
        key = await evaluate_key(scope, step.key, frame, previous)
        begin_wait(scope, in_seconds(step.timeout), step.wait_for, key)
    wait = scope.state.waits[scope.path]
    if (data := await finish_wait(scope)) is not None:
        scope.learn_from(step.id, data)
        return data
    if step.on_timeout == "continue":
        return NONE
    why = "a trial waits for no signal" if scope.state.mode.trial else "it did not come"
    raise Failure("timeout", f"`{step.id}` waited for {wait}, and {why}")


async def sleep(step: SleepStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    if scope.path not in scope.state.waits:
        if isinstance(step.sleep, Until):
            begin_wait(
                scope, _time_in(await evaluate(scope, step.sleep.until, args=frame.args, previous=previous))
            )
        else:
            begin_wait(scope, in_seconds(step.sleep))
    await finish_wait(scope)
    return frame.args


async def evaluate_key(scope: Scope, key: str | None, frame: Frame, previous: Value) -> str | None:
    try:
        return key and key_of((await evaluate(scope, key, args=frame.args, previous=previous)).shown)
    except Mistake as mistake:
        raise Failure("expression_error", str(mistake)) from None


def _time_in(value: Value) -> datetime:
    try:
        return moment(value.shown)
    except Mistake as mistake:
        raise Failure("expression_error", str(mistake)) from None

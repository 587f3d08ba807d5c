"""The `run` step: advances a function, carries out each call that it makes, and keeps the outcomes."""

import asyncio
from dataclasses import dataclass, field, replace

from temporalio import workflow

from retinue.schemas.envelope import Error
from retinue.schemas.errors import Failure
from retinue.schemas.payloads.functions import Advanced, AskPerson, ContextCall
from retinue.schemas.team_file.steps import RunStep
from retinue.schemas.values.value import Value
from retinue.workflows.calls.earlier_writes import has_writes
from retinue.workflows.functions import sessions
from retinue.workflows.functions.context_calls import ContextCalls
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import describe_input
from retinue.workflows.runtime.waiting import wait_until
from retinue.workflows.state.frames import Frame, FunctionProgress, OpenCall
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Rejected, Scope, Stopped

_UNWANTED = Error(code="function_error", message="the function no longer waits for this call")


async def run_function(step: RunStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    progress = frame.progress = frame.progress or FunctionProgress()
    assert isinstance(progress, FunctionProgress)
    work = Work(scope.path, frame.started_at)
    scope = replace(scope, agent=step.id).within(work)
    calls = ContextCalls(step, scope.path, progress, {"args": frame.args, "previous": previous})
    result = await _CodeStep(step, scope, progress, work, calls).run()
    scope.learn_from(step.id, result)
    return result


@dataclass(frozen=True)
class _CodeStep:
    step: RunStep
    scope: Scope
    progress: FunctionProgress
    work: Work
    calls: ContextCalls
    running: set[asyncio.Task[None]] = field(default_factory=set)

    async def run(self) -> Value:
        scope, progress = self.scope, self.progress
        for key in progress.open:
            self._start(key)
        while True:
            if scope.hold is not None:
                if (answer := await holds.await_decision(scope)).decision == "resolve":
                    return Value.of(answer.data)
                progress.begin_again()
            await self._run_to_an_end()
            if progress.rejection is not None:
                raise Rejected(progress.rejection)
            if progress.failure is not None:
                raise Failure(progress.failure.code, progress.failure.message)
            if progress.is_stopped or scope.stopped:
                raise Stopped
            if progress.result is not None:
                return progress.result
            self._hold_or_fail()

    async def _run_to_an_end(self) -> None:
        """Returns only after all calls have stopped, so that none goes unrecorded."""
        scope, progress = self.scope, self.progress

        def has_news() -> bool:
            is_nudged = progress.session in scope.state.nudged_sessions
            return progress.is_over or progress.has_news or is_nudged or not progress.open

        try:
            while not progress.is_over:
                await scope.checkpoint(until=has_news)
                if not progress.is_over and (advanced := await sessions.advance(self.step, scope, progress)):
                    self._take(advanced)
        except Exception as error:
            self._end_with(error)
        self._stop(list(progress.open))
        await wait_until(lambda: not progress.open)
        await sessions.close(scope, progress)

    def _take(self, advanced: Advanced) -> None:
        scope, progress = self.scope, self.progress
        if progress.is_over:
            return
        for key in advanced.cancelled:
            self._note_cancelled(key)
        if advanced.passed_by:
            self._note_divergence(advanced.passed_by)
        progress.result, progress.error = advanced.result, advanced.error
        progress.last_errors = advanced.blamed or progress.last_errors
        if advanced.result is not None and (left := sum(not it.brake.error for it in progress.open.values())):
            scope.warn(
                f"`{self.step.subject}` returned without waiting for {left} of its calls, which are stopped"
            )
        for key, asked in advanced.calls.items():
            self._open(key, asked)

    def _note_cancelled(self, key: str) -> None:
        """A function that takes a write for failed, after a timeout of its own, may well make it again."""
        progress = self.progress
        self._stop([key])
        if key in progress.open:
            progress.unfinished.append(progress.open[key].number)
        elif key in progress.writers:
            progress.unfinished.append(progress.writers[key])
            self._warn_of_unseen_write(progress.writers[key])

    def _warn_of_unseen_write(self, number: int) -> None:
        self.scope.warn(
            f"`{self.step.subject}` gave up on its call `{self.scope.at(number).path}`, which has written"
        )

    def _note_divergence(self, passed_by: list[str]) -> None:
        scope, progress = self.scope, self.progress
        is_writing = any(self.work.name in write.works for write in scope.state.journal.open.values())
        is_approved = bool(progress.approval) or any(
            isinstance(it.asked, AskPerson) for it in progress.open.values()
        )
        progress.may_repeat_writes |= is_writing or is_approved or has_writes(scope, self.work)
        progress.stale += passed_by
        self._stop(passed_by)
        asking = ", and each new write waits for a person" if progress.may_repeat_writes else ""
        scope.warn(
            f"`{self.step.subject}` at `{scope.path}` ran again and took another way, so its new requests are "
            f"paid for{asking}; its code has changed, or its calls depend on the time or on chance"
        )

    def _open(self, key: str, asked: ContextCall) -> None:
        progress = self.progress
        if progress.calls_made >= self.step.max_calls:
            message = f"`{self.step.subject}` has not ended within its {self.step.max_calls:,} `max_calls`"
            raise Failure("loop_limit", message)
        progress.open[key] = OpenCall(number=progress.calls_made, asked=asked, began_at=workflow.now())
        progress.calls_made += 1
        self._start(key)

    def _start(self, key: str) -> None:
        self.running.add(task := asyncio.create_task(self._carry_out(key)))
        task.add_done_callback(self.running.discard)

    async def _carry_out(self, key: str) -> None:
        progress, call = self.progress, self.progress.open[key]
        scope = self.scope.at(call.number)
        work, outcome = Work(scope.path, call.began_at), None
        scope = replace(scope, fan_outs=(*scope.fan_outs, call.brake)).within(work)
        try:
            outcome = await self.calls.carry_out(scope, key, call)
        except Exception as error:
            if type(error) is not Stopped or call.brake.error is None:
                self._end_with(error)
        holds.withdraw(scope)
        has_written = has_writes(scope, work)
        if was_cancelled := call.number in progress.unfinished:
            progress.unfinished.remove(call.number)
        if has_written:
            progress.writers[key] = call.number
            progress.unfinished += [call.number] if was_cancelled or outcome is None or outcome.error else []
        if has_written and was_cancelled:
            self._warn_of_unseen_write(call.number)
        if outcome is not None:
            progress.note_outcome(outcome, is_harmless=not has_written and self.calls.only_reads(call.asked))
        del progress.open[key]
        progress.has_news = True

    def _end_with(self, error: Exception) -> None:
        """The function is never told of this error, so it cannot catch it and go on."""
        progress = self.progress
        if isinstance(error, Rejected):
            progress.rejection = progress.rejection or error.answer
        elif isinstance(error, Stopped):
            progress.is_stopped = True
        else:
            progress.failure = progress.failure or Error.of(Failure.of(error))
        self._stop(list(progress.open))

    def _stop(self, keys: list[str]) -> None:
        for key in keys:
            if call := self.progress.open.get(key):
                call.brake.error = _UNWANTED

    def _hold_or_fail(self) -> None:
        scope, error = self.scope, self.progress.error
        assert error is not None
        message = f"`{self.step.subject}` failed: {error.message}"
        may_hold = scope.holds_failures and error.code != "invalid_input"
        scope.attribute("beyond_model", "hold" if may_hold else "fail", message)
        if not may_hold:
            raise Failure(error.code, message)
        advice = [
            "`retry` runs the function again, as a worker has it then. No write is repeated.",
            "`resolve` gives the step's result in its place.",
        ]
        sections = {"What to do": advice, "Its input": describe_input(scope, scope.args)}
        holds.open_hold(scope, "failure", f"{error.code}: {message}", sections, data_schema=holds.ANY_ANSWER)

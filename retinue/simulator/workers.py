"""Workers, and the activities that they run: with Temporal's retries, timeouts, heartbeats and cancellation."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from temporalio.activity import ActivityCancellationDetails, Info
from temporalio.api.enums.v1 import TimeoutType
from temporalio.api.failure.v1 import ActivityFailureInfo, CanceledFailureInfo, Failure, TimeoutFailureInfo
from temporalio.bridge.proto import activity_result
from temporalio.bridge.proto.activity_result import ActivityResolution
from temporalio.bridge.proto.workflow_commands import ScheduleActivity, ScheduleLocalActivity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.testing import ActivityEnvironment

from retinue.simulator.loop import PROCESS
from retinue.temporal import sdk

if TYPE_CHECKING:
    from retinue.simulator.server import Server

_INFO = ActivityEnvironment.default_info()
_START_TO_CLOSE = TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE
_HEARTBEAT = TimeoutType.TIMEOUT_TYPE_HEARTBEAT


class Worker:
    """Takes the place of the SDK's worker, for the process in whose context it is made."""

    def __init__(
        self,
        server: "Server",
        task_queue: str,
        workflows: Sequence[type],
        activities: Sequence[Callable[..., Any]],
        grace: timedelta,
    ) -> None:
        self.queue = task_queue
        self.workflows = {sdk.workflow_type_of(workflow): workflow for workflow in workflows}
        self.activities: dict[str, tuple[Callable[..., Any], list[type]]] = {}
        """Each function and the types of its arguments, by the activity's name."""
        for function in activities:
            name, argument_types = sdk.signature_of(function)
            self.activities[name] = function, argument_types
        self.context = copy_context()
        self.running: set[asyncio.Task[None]] = set()
        self._server, self._grace = server, grace

    @property
    def is_frozen(self) -> bool:
        return (process := self.context.get(PROCESS)) is not None and process.is_frozen

    async def __aenter__(self) -> Self:
        self._server.add_worker(self)
        return self

    async def __aexit__(self, *_error: object) -> None:
        self._server.remove_worker(self)
        if self.running:
            await asyncio.wait(self.running, timeout=self._grace.total_seconds())
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)


@dataclass
class _Attempt:
    number: int
    started_at: float
    heard_at: float
    watchdog: asyncio.TimerHandle | None = None
    cancel: Callable[[ActivityCancellationDetails], None] | None = None
    """Set while the activity's function runs, until it has been cancelled."""


class Activity:
    """One scheduled activity, over all its attempts."""

    def __init__(
        self,
        server: "Server",
        command: ScheduleActivity | ScheduleLocalActivity,
        place: tuple[str, str, str],
        on_end: Callable[[ActivityResolution], None],
    ) -> None:
        """`place` is its task queue, its workflow's id and its run's."""
        self._server, self._command, self._place, self._on_end = server, command, place, on_end
        self._timeout_seconds = command.start_to_close_timeout.ToNanoseconds() / 1e9
        self._heartbeat_seconds = (
            command.heartbeat_timeout.ToNanoseconds() / 1e9 if isinstance(command, ScheduleActivity) else 0
        )
        self._attempts, self._is_cancelled, self._has_ended = 0, False, False
        self._current: _Attempt | None = None

    def schedule(self, delay: float = 0) -> None:
        self._server.later(self._dispatch, delay)
        if (seconds := self._command.schedule_to_start_timeout.ToSeconds()) and not self._attempts:
            self._server.later(self._time_out_unless_taken, seconds)

    def cancel(self) -> None:
        """Cancel the activity. An attempt under way hears of that with its next heartbeat."""
        self._is_cancelled = True
        if self._current is None:
            self._end_cancelled()

    def forget(self) -> None:
        """Stop the activity's timeouts and retries, and report no result: nobody waits for one any more."""
        self._has_ended = True
        self._give_up_attempt()

    def run_on(self, worker: Worker) -> None:
        self._attempts += 1
        loop = self._server.loop
        attempt = self._current = _Attempt(self._attempts, started_at=loop.time(), heard_at=loop.time())
        # A local activity is part of its workflow task, which the simulator never breaks off.
        is_local = isinstance(self._command, ScheduleLocalActivity)
        self._server.attempts[self._token(attempt.number)] = self
        context = (self._server.context if is_local else worker.context).copy()
        worker.running.add(task := loop.create_task(self._execute(worker, attempt), context=context))
        task.add_done_callback(worker.running.discard)
        self._watch(attempt)

    def _time_out_unless_taken(self) -> None:
        if not (self._attempts or self._has_ended):
            info = TimeoutFailureInfo(timeout_type=TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_START)
            cause = self._wrapped(Failure(message="timed out", timeout_failure_info=info))
            self._end(ActivityResolution(failed=activity_result.Failure(failure=cause)))

    def _dispatch(self) -> None:
        # A frozen worker may have a poll open, and so be given an activity.
        if not self._has_ended and (worker := self._server.worker_for(self._place[0], self._dispatch)):
            self.run_on(worker)

    async def _execute(self, worker: Worker, attempt: _Attempt) -> None:
        converter, failure = self._server.converter, Failure()
        try:
            function, types = worker.activities[self._command.activity_type]
            arguments = converter.payload_converter.from_payloads(self._command.arguments, types)
            self._enter_context(attempt)
            with self._server.loop.real_time():
                result = await function(*arguments)
            [payload] = converter.payload_converter.to_payloads([result])
        except asyncio.CancelledError:
            failure.message = "the worker has stopped"
            failure.application_failure_info.type = "WorkerShutdown"
            if attempt is self._current and self._is_cancelled:
                self._end_cancelled()
        except Exception as error:
            if isinstance(error, ApplicationError) and error.category == ApplicationErrorCategory.BENIGN:
                # Nobody reads the traceback of a foreseen failure, and an outage would format thousands.
                error.__traceback__ = None
            converter.failure_converter.to_failure(error, converter.payload_converter, failure)
        else:
            if attempt is self._current:
                self._end(ActivityResolution(completed=activity_result.Success(result=payload)))
        finally:
            attempt.cancel = None
        if attempt is self._current:
            self._fail(failure)

    def _enter_context(self, attempt: _Attempt) -> None:
        """Let the current asyncio task heartbeat, learn of its workflow, and be cancelled."""
        task = asyncio.current_task()
        info = partial(self._info, attempt.number)
        context = sdk.ActivityContext(self._server.client, info, lambda *_: self._hear_from(attempt))

        def cancel(details: ActivityCancellationDetails) -> None:
            assert task is not None
            attempt.cancel = None
            context.note_cancellation(details)
            task.cancel()

        attempt.cancel = cancel
        context.enter()

    def _info(self, attempt_number: int) -> Info:
        queue, workflow_id, run_id = self._place
        return replace(
            _INFO,
            activity_type=self._command.activity_type,
            attempt=attempt_number,
            task_queue=queue,
            task_token=self._token(attempt_number),
            workflow_id=workflow_id,
            workflow_run_id=run_id,
        )

    def _token(self, attempt_number: int) -> bytes:
        return f"{self._place[2]} {self._command.seq} {attempt_number}".encode()

    def take_heartbeat(self) -> bool:
        """Take a heartbeat that a client sends for the current attempt. Returns whether that is to be cancelled."""
        assert self._current is not None
        self._current.heard_at = self._server.loop.time()
        return self._is_cancelled

    def _hear_from(self, attempt: _Attempt) -> None:
        attempt.heard_at = self._server.loop.time()
        if attempt.cancel is None:
            return
        if attempt is not self._current:
            attempt.cancel(ActivityCancellationDetails(not_found=True))
        elif self._is_cancelled:
            attempt.cancel(ActivityCancellationDetails(cancel_requested=True))

    def _watch(self, attempt: _Attempt) -> None:
        """Time the attempt out, or look again at the next moment at which it could."""
        loop, kind, deadline = self._server.loop, _START_TO_CLOSE, attempt.started_at + self._timeout_seconds
        if self._heartbeat_seconds and attempt.heard_at + self._heartbeat_seconds < deadline:
            kind, deadline = _HEARTBEAT, attempt.heard_at + self._heartbeat_seconds
        if deadline > loop.time() + 1e-5:
            attempt.watchdog = loop.call_at(deadline, self._watch, attempt, context=self._server.context)
        else:
            self._fail(
                Failure(message="timed out", timeout_failure_info=TimeoutFailureInfo(timeout_type=kind))
            )

    def _fail(self, cause: Failure) -> None:
        self._give_up_attempt()
        policy = self._command.retry_policy
        is_last = (
            0 < policy.maximum_attempts <= self._attempts or cause.application_failure_info.non_retryable
        )
        if is_last or self._is_cancelled:
            self._end(ActivityResolution(failed=activity_result.Failure(failure=self._wrapped(cause))))
        else:
            self.schedule(min(2 ** min(self._attempts - 1, 8), policy.maximum_interval.ToSeconds() or 100))

    def _end_cancelled(self) -> None:
        cause = Failure(message="cancelled", canceled_failure_info=CanceledFailureInfo())
        self._end(ActivityResolution(cancelled=activity_result.Cancellation(failure=self._wrapped(cause))))

    def _end(self, resolution: ActivityResolution) -> None:
        if not self._has_ended:
            self.forget()
            self._on_end(resolution)

    def _give_up_attempt(self) -> None:
        if self._current is not None:
            del self._server.attempts[self._token(self._current.number)]
            if self._current.watchdog is not None:
                self._current.watchdog.cancel()
        self._current = None

    def _wrapped(self, cause: Failure) -> Failure:
        info = ActivityFailureInfo(activity_id=self._command.activity_id)
        info.activity_type.name = self._command.activity_type
        return Failure(message="the activity failed", cause=cause, activity_failure_info=info)

"""Stands in for Temporal's server and the SDK's core: it keeps runs, and gives them their workflow tasks."""

import asyncio
import random
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any

from temporalio.api.common.v1 import Memo, Payload
from temporalio.bridge.proto import workflow_activation as jobs
from temporalio.bridge.proto.workflow_activation import WorkflowActivationJob as Job
from temporalio.client import Client
from temporalio.converter import DataConverter

from retinue.schemas.limits import MIB
from retinue.simulator import commands
from retinue.simulator.history import History
from retinue.simulator.loop import VirtualLoop
from retinue.simulator.runs import Parent, Run
from retinue.simulator.workers import Activity, Worker

_STICKY_SECONDS = 3
_LONG_BYTES = 4 * MIB


@dataclass(frozen=True)
class Conditions:
    """How the simulated Temporal behaves."""

    latency_seconds: float = 0
    """Each hop takes a random time up to this, so that things arrive in many orders."""
    eviction_rate: float = 0
    """The share of workflow tasks that begin with a replay of the whole history."""
    repeat_rate: float = 0
    """The share of clients' signals that arrive twice."""
    long_events: int = 4096
    """The length of a history at which continue-as-new is suggested."""


class Server:
    client: Client
    """The client that activities are given."""

    def __init__(
        self, loop: VirtualLoop, dice: random.Random, conditions: Conditions, converter: DataConverter
    ) -> None:
        self.loop, self.dice, self.conditions, self.converter = loop, dice, conditions, converter
        self.context = Context()
        """No process owns the server's callbacks, so none that is frozen holds them up."""
        self.runs: dict[str, Run] = {}
        """By run id."""
        self.newest: dict[str, Run] = {}
        """By workflow id."""
        self.attempts: dict[bytes, Activity] = {}
        """The activities that have an attempt under way, by its task token."""
        self.stalled: list[str] = []
        """Why each workflow is stuck that real Temporal would not let go on."""
        self.on_memo: list[Callable[[Run, str], None]] = []
        """Listeners, which are told of every key that a run sets in its memo."""
        self.on_stall: Callable[[], None] = lambda: None
        self._workers: defaultdict[str, list[Worker]] = defaultdict(list)
        self._waiting: list[Callable[[], None]] = []

    def latency(self) -> float:
        return self.dice.random() * self.conditions.latency_seconds

    def later(self, action: Callable[[], None], delay: float = 0) -> asyncio.TimerHandle:
        return self.loop.call_at(self.loop.time() + (delay + self.latency()), action, context=self.context)

    def add_worker(self, worker: Worker) -> None:
        self._workers[worker.queue].append(worker)
        self.look_for_workers()

    def remove_worker(self, worker: Worker) -> None:
        if worker in self._workers[worker.queue]:
            self._workers[worker.queue].remove(worker)

    def workers(self, queue: str | None = None) -> list[Worker]:
        return [
            worker for name, polling in self._workers.items() if queue in (None, name) for worker in polling
        ]

    def look_for_workers(self) -> None:
        waiting, self._waiting = self._waiting, []
        for action in waiting:
            self.later(action)

    def worker_for(self, queue: str, retry: Callable[[], None], *, is_awake: bool = False) -> Worker | None:
        """Pick one of a queue's workers. If there is none, `retry` is called when there may be."""
        if found := [worker for worker in self._workers[queue] if not (is_awake and worker.is_frozen)]:
            return self.dice.choice(found)
        self._waiting.append(retry)
        return None

    def new_run_id(self) -> str:
        return str(uuid.UUID(int=self.dice.getrandbits(128)))

    def start(
        self,
        id: str,
        workflow_type: str,
        queue: str,
        arguments: Iterable[Payload],
        memo: Mapping[str, Payload],
        parent: Parent | None = None,
        before: Run | None = None,
    ) -> Run:
        run_id = self.new_run_id()
        start = jobs.InitializeWorkflow(
            workflow_id=id,
            workflow_type=workflow_type,
            arguments=arguments,
            memo=Memo(fields=memo),
            randomness_seed=self.dice.getrandbits(63),
            original_execution_run_id=run_id,
            first_execution_run_id=before.start.first_execution_run_id if before else run_id,
            continued_from_execution_run_id=before.run_id if before else "",
        )
        start.start_time.FromMicroseconds(round(self.loop.wall_time() * 1e6))
        run = self.add(Run(start, run_id, queue, parent, dict(memo)))
        self.deliver(run, Job(initialize_workflow=start))
        return run

    def add(self, run: Run) -> Run:
        self.runs[run.run_id] = self.newest[run.id] = run
        return run

    def find(self, id: str, run_id: str = "") -> Run | None:
        return self.runs.get(run_id) if run_id else self.newest.get(id)

    def forget(self, id: str) -> None:
        """As when the retention of a closed workflow is over: its id is free again."""
        assert not self.newest.pop(id).is_running

    def deliver(self, run: Run, job: Job) -> None:
        if run.is_running:
            run.jobs.append(job)
            self.wake(run)

    def signal(self, run: Run, name: str, arguments: Iterable[Payload]) -> None:
        self.deliver(run, Job(signal_workflow=jobs.SignalWorkflow(signal_name=name, input=arguments)))

    def request_cancel(self, run: Run) -> None:
        if not run.is_cancel_requested:
            run.is_cancel_requested = True
            self.deliver(run, Job(cancel_workflow=jobs.CancelWorkflow()))

    def wake(self, run: Run) -> None:
        """Schedule a workflow task. If the run's worker is frozen, Temporal first waits a while for it."""
        if not (run.is_scheduled or run.local_activities):
            run.is_scheduled = True
            is_silent = run.worker is not None and run.worker.is_frozen
            self.later(partial(self._give_task, run), _STICKY_SECONDS * is_silent)

    def go_on_after_local_activity(self, run: Run, job: Job) -> None:
        run.local_activities -= 1
        self._guarded(run, lambda: self._activate(run, [job], begins_a_task=False))
        if run.jobs or run.queries:
            self.wake(run)

    def replay_all(self) -> None:
        """Replay every run's history. One that does not replay is added to `stalled`."""
        for run in self.runs.values():
            if run.history is not None:
                self._guarded(run, run.history.replay)

    def close_down(self) -> None:
        """Evict every run, since a workflow's coroutines have to be ended inside their own loop."""
        self._workers.clear()
        for run in self.runs.values():
            commands.drop_pending(run)
            if run.history is not None:
                self._guarded(run, run.history.evict)

    def _give_task(self, run: Run) -> None:
        is_cached = (
            run.worker in self._workers[run.queue] and run.worker is not None and not run.worker.is_frozen
        )
        if not is_cached:
            run.worker = self.worker_for(run.queue, lambda: self._give_task(run), is_awake=True)
        if run.worker is not None:
            run.is_scheduled = False
            is_cold = not is_cached or self.dice.random() < self.conditions.eviction_rate
            self._guarded(run, lambda: self._work_on(run, is_cold=is_cold))

    def _work_on(self, run: Run, *, is_cold: bool) -> None:
        assert run.worker is not None
        if run.history is None:
            known = run.worker.workflows
            workflow_class = known.get(run.start.workflow_type) or known[None]
            run.history = History(workflow_class, run.info(self.loop.wall_time()), run.start, self.converter)
        elif is_cold:
            run.history.evict()
        if run.jobs and run.is_running:
            taken, run.jobs = run.jobs, []
            self._activate(run, taken, begins_a_task=True)
        while run.queries and run.history.steps and not run.local_activities:
            job, result = run.queries.pop(0)
            if not result.done():
                result.set_result(run.history.query(job).respond_to_query)
        if not run.is_running:
            run.history.evict()

    def _activate(self, run: Run, taken: list[Job], *, begins_a_task: bool) -> None:
        history, at = run.history, self.loop.wall_time()
        assert history is not None
        is_long = history.length >= self.conditions.long_events or history.size_bytes >= _LONG_BYTES
        if not begins_a_task:
            first = history.steps[-1].activation
            at, is_long = first.timestamp.ToMicroseconds() / 1e6, first.continue_as_new_suggested
        issued = history.activate(taken, at, begins_a_task=begins_a_task, is_long=is_long)
        commands.carry_out(self, run, issued)

    def _guarded(self, run: Run, action: Callable[[], Any]) -> None:
        """Do something with a run's workflow code, and note the run as stalled if that fails."""
        try:
            action()
        except Exception as error:
            self.stalled.append(f"{run.id}: {type(error).__name__}: {error}")
            self.on_stall()

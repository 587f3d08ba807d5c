"""One run's workflow code, and the record of its activations from which it can be replayed."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from temporalio import workflow
from temporalio.bridge.proto.workflow_activation import (
    InitializeWorkflow,
    NotifyHasPatch,
    RemoveFromCache,
    WorkflowActivation,
)
from temporalio.bridge.proto.workflow_activation import WorkflowActivationJob as Job
from temporalio.bridge.proto.workflow_commands import WorkflowCommand as Command
from temporalio.converter import DataConverter
from temporalio.worker import UnsandboxedWorkflowRunner, WorkflowInstance

from retinue.temporal import sdk

# A workflow task is three events. Most jobs are one, and an activity's result is two.
_EVENTS_OF_A_TASK = 3


class WorkflowTaskFailed(Exception):
    """Real Temporal would try the workflow task again for ever."""


@dataclass(frozen=True)
class Step:
    """An activation as a replay gives it, and the commands that it has to lead to."""

    activation: WorkflowActivation
    commands: list[Command]
    begins_a_task: bool
    """False if it only brings a local activity's result."""


@dataclass
class History:
    workflow_class: type
    info: workflow.Info
    start: InitializeWorkflow
    converter: DataConverter
    steps: list[Step] = field(default_factory=list)
    length: int = 1
    size_bytes: int = 0
    _flags: set[int] = field(default_factory=set)
    _instance: WorkflowInstance | None = None

    def activate(
        self, jobs: Sequence[Job], at: float, *, begins_a_task: bool, is_long: bool
    ) -> list[Command]:
        self._restore()
        length = self.length + (_EVENTS_OF_A_TASK + len(jobs) if begins_a_task else 0)
        length += sum(it.HasField("resolve_activity") for it in jobs)
        size_bytes = self.size_bytes + sum(it.ByteSize() for it in jobs)
        activation = self._activation(jobs, at, length, size_bytes, is_long)
        commands = self._run(activation)
        if (step := _for_replay(activation, commands, begins_a_task)) is not None:
            self.steps.append(step)
            self.length = length + len(step.commands)
            self.size_bytes = size_bytes + sum(it.ByteSize() for it in step.commands)
        return commands

    def query(self, job: Job) -> Command:
        self._restore()
        last = self.steps[-1].activation
        at = last.timestamp.ToMicroseconds() / 1e6
        return self._run(
            self._activation([job], at, self.length, self.size_bytes, last.continue_as_new_suggested)
        )[0]

    def evict(self) -> None:
        """The next activation replays the whole history first."""
        if self._instance is not None:
            job = Job(remove_from_cache=RemoveFromCache())
            self._run(
                WorkflowActivation(run_id=self.info.run_id, jobs=[job], available_internal_flags=self._flags)
            )
            self._instance = None

    def replay(self) -> None:
        """Raises if the history does not give the same commands again."""
        self.evict()
        self._restore()

    def branch(self, run_id: str, step: int) -> "History":
        """The history of a run that is reset to just before a step."""
        first_lost = self.steps[step].activation
        return replace(
            self,
            info=replace(self.info, run_id=run_id),
            steps=self.steps[:step],
            length=first_lost.history_length,
            size_bytes=first_lost.history_size_bytes,
            _flags=set(self._flags) if step else set(),
            _instance=None,
        )

    def _restore(self) -> None:
        if self._instance is not None:
            return
        info = replace(self.info, raw_memo=dict(self.start.memo.fields))
        details = sdk.instance_details(self.workflow_class, info, self.start.randomness_seed, self.converter)
        self._instance = UnsandboxedWorkflowRunner().create_instance(sdk.with_all_jobs_at_once(details))
        for number, step in enumerate(self.steps):
            again = self._run(step.activation)
            kinds = [[it.WhichOneof("variant") for it in side] for side in (step.commands, again)]
            # Temporal compares only the kinds. The arguments hold the events, so they count too, except that a
            # tool's request names its run, which is another after a reset.
            if kinds[0] != kinds[1] or (step.activation.run_id == info.run_id and again != step.commands):
                raise WorkflowTaskFailed(f"step {number} gave {kinds[0]}, and its replay differs: {kinds[1]}")

    def _activation(
        self, jobs: Sequence[Job], at: float, length: int, size_bytes: int, is_long: bool
    ) -> WorkflowActivation:
        activation = WorkflowActivation(
            run_id=self.info.run_id,
            jobs=jobs,
            history_length=length,
            history_size_bytes=size_bytes,
            continue_as_new_suggested=is_long,
            available_internal_flags=self._flags,
        )
        activation.timestamp.FromMicroseconds(round(at * 1e6))
        return activation

    def _run(self, activation: WorkflowActivation) -> list[Command]:
        assert self._instance is not None
        loop = asyncio.get_running_loop()
        try:
            completion = self._instance.activate(activation)
        finally:
            sdk.restore_running_loop(loop)
        if completion.HasField("failed"):
            failure = completion.failed.failure
            raise WorkflowTaskFailed(f"{failure.message}\n{failure.stack_trace}")
        self._flags.update(completion.successful.used_internal_flags)
        activation.available_internal_flags[:] = sorted(self._flags)
        return list(completion.successful.commands)


def _for_replay(activation: WorkflowActivation, commands: list[Command], begins_a_task: bool) -> Step | None:
    """An update that its validator refuses leaves nothing in the history."""
    responses = [it.update_response for it in commands if it.HasField("update_response")]
    accepted = {it.protocol_instance_id for it in responses if it.HasField("accepted")}
    refused = {it.do_update.id for it in activation.jobs if it.HasField("do_update")} - accepted
    for index in reversed(range(len(activation.jobs))):
        if (job := activation.jobs[index]).do_update.id in refused:
            del activation.jobs[index]
        elif job.HasField("do_update"):
            job.do_update.run_validator = False
    patches = [it.set_patch_marker.patch_id for it in commands if it.HasField("set_patch_marker")]
    activation.jobs.extend(Job(notify_has_patch=NotifyHasPatch(patch_id=it)) for it in patches)
    activation.is_replaying = True
    kept = [it for it in commands if it.update_response.protocol_instance_id not in refused]
    return Step(activation, kept, begins_a_task) if activation.jobs or kept else None

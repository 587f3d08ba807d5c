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

from retinue.schemas.limits import MIB
from retinue.temporal import sdk

# A workflow task is three events. Most jobs are one, and an activity's result is two.
_EVENTS_OF_A_TASK = 3
_COMMAND_BYTES = 4 * MIB
_PAYLOAD_BYTES = 2 * MIB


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
        """Give the workflow its jobs, record the step, and return the commands that it issues."""
        self._restore()
        length = self.length + (_EVENTS_OF_A_TASK + len(jobs) if begins_a_task else 0)
        size_bytes = self.size_bytes
        for job in jobs:
            length += job.HasField("resolve_activity")
            size_bytes += job.ByteSize()
        activation = self._activation(jobs, at, length, size_bytes, is_long)
        commands = self._run(activation)
        issued_bytes = _checked_size(commands)
        kept = _prepare_for_replay(activation, commands)
        if activation.jobs or kept:
            self.steps.append(Step(activation, kept, begins_a_task))
            self.length = length + len(kept)
            self.size_bytes = size_bytes + (issued_bytes if kept is commands else _checked_size(kept))
        return commands

    def query(self, job: Job) -> Command:
        self._restore()
        last = self.steps[-1].activation
        at = last.timestamp.ToMicroseconds() / 1e6
        return self._run(
            self._activation([job], at, self.length, self.size_bytes, last.continue_as_new_suggested)
        )[0]

    def evict(self) -> None:
        """Drop the workflow's instance, so that the next activation replays the whole history first."""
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
        """Unless the workflow has an instance, make one and replay the history on it."""
        if self._instance is not None:
            return
        info = replace(self.info, raw_memo=dict(self.start.memo.fields))
        details = sdk.instance_details(self.workflow_class, info, self.start.randomness_seed, self.converter)
        self._instance = UnsandboxedWorkflowRunner().create_instance(sdk.with_all_jobs_at_once(details))
        for number, step in enumerate(self.steps):
            again = self._run(step.activation)
            if again == step.commands:
                continue
            first, second = _kinds_of(step.commands), _kinds_of(again)
            # Temporal compares only the kinds. The arguments hold the events, so they count too, except that a
            # tool's request names its run, which is another after a reset.
            if first != second or step.activation.run_id == info.run_id:
                raise WorkflowTaskFailed(f"step {number} gave {first}, and its replay differs: {second}")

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
        outcome = completion.successful
        if outcome.used_internal_flags:
            self._flags.update(outcome.used_internal_flags)
            activation.available_internal_flags[:] = sorted(self._flags)
        return outcome.commands[:]


def _kinds_of(commands: list[Command]) -> list[str | None]:
    return [command.WhichOneof("variant") for command in commands]


def _checked_size(commands: list[Command]) -> int:
    """The bytes of one activation's commands, which have to be within Temporal's limits."""
    total = 0
    for command in commands:
        total += (size := command.ByteSize())
        if size > _PAYLOAD_BYTES:
            raise WorkflowTaskFailed(f"`{command.WhichOneof('variant')}` has a payload of over 2 MiB")
    if total > _COMMAND_BYTES:
        raise WorkflowTaskFailed("its commands come to more than Temporal takes at once")
    return total


def _prepare_for_replay(activation: WorkflowActivation, commands: list[Command]) -> list[Command]:
    """Turn an activation into the one that a replay gives, and return the commands that the history keeps."""
    activation.is_replaying = True
    kept = commands
    for index, job in reversed(list(enumerate(activation.jobs))):
        if not job.HasField("do_update"):
            continue
        job.do_update.run_validator = False
        responses = [
            command
            for command in commands
            if command.update_response.protocol_instance_id == job.do_update.id
        ]
        # An update that its validator refuses leaves nothing in the history.
        if not any(response.update_response.HasField("accepted") for response in responses):
            kept = [command for command in kept if command not in responses]
            del activation.jobs[index]
    for command in commands:
        if command.HasField("set_patch_marker"):
            activation.jobs.add(notify_has_patch=NotifyHasPatch(patch_id=command.set_patch_marker.patch_id))
    return kept

"""Resets a run as Temporal does: a new run replays the history up to a workflow task, and goes on from there."""

from temporalio.bridge.proto.workflow_activation import UpdateRandomSeed
from temporalio.bridge.proto.workflow_activation import WorkflowActivationJob as Job
from temporalio.bridge.proto.workflow_commands import WorkflowCommand as Command

from retinue.simulator import commands
from retinue.simulator.history import Step
from retinue.simulator.runs import Run, Update
from retinue.simulator.server import Server

# What each kind of job settles, and the kind of command that began it.
_SETTLES = {
    "fire_timer": "start_timer",
    "resolve_activity": "schedule_activity",
    "resolve_child_workflow_execution": "start_child_workflow_execution",
    "resolve_signal_external_workflow": "signal_external_workflow_execution",
}


def reset_points(run: Run) -> list[int]:
    """The steps at which a run can be reset. The simulator cannot hand a child or a signal on to a new run."""
    steps = run.history.steps if run.history and not run.local_activities else []
    return [
        number
        for number, step in enumerate(steps)
        if step.begins_a_task
        and all(kind in ("start_timer", "schedule_activity") for kind, _ in _pending(steps, number))
    ]


def reset(server: Server, old: Run, point: int) -> Run:
    assert old.history is not None
    steps, run_id = old.history.steps, server.new_run_id()
    if old.is_running:
        commands.terminate(server, old, is_reset=True)
    run = server.add(Run(old.start, run_id, old.queue, old.parent, dict(old.start.memo.fields)))
    run.history = old.history.branch(run_id, point)
    for step in steps[:point]:
        _note_updates(run, list(step.activation.jobs))
        lasting = ("modify_workflow_properties", "update_response")
        commands.carry_out(
            server, run, [command for command in step.commands if command.WhichOneof("variant") in lasting]
        )
    for command, issued_at in _pending(steps, point).values():
        commands.resume(server, run, command, server.loop.wall_time() - issued_at)
    # The new run is sent each signal and update that the old one took later.
    later = [job for step in steps[point + 1 :] for job in step.activation.jobs]
    again = [job for job in later if job.WhichOneof("variant") in ("signal_workflow", "do_update")]
    first = [job for job in steps[point].activation.jobs if not job.HasField("notify_has_patch")]
    _note_updates(run, [*first, *again])
    run.is_cancel_requested = any(
        job.HasField("cancel_workflow") for step in steps[: point + 1] for job in step.activation.jobs
    )
    seed = Job(update_random_seed=UpdateRandomSeed(randomness_seed=server.dice.getrandbits(63)))
    for job in [*first, seed, *again]:
        server.deliver(run, job)
    return run


def _note_updates(run: Run, jobs: list[Job]) -> None:
    run.updates |= {job.do_update.id: Update(job) for job in jobs if job.HasField("do_update")}


def _pending(steps: list[Step], point: int) -> dict[tuple[str, int], tuple[Command, float]]:
    """What has been begun before a step, and is not settled by that step's jobs, with when it was begun."""
    found: dict[tuple[str, int], tuple[Command, float]] = {}
    for number, step in enumerate(steps[: point + 1]):
        for job in step.activation.jobs:
            if (kind := str(job.WhichOneof("variant"))) in _SETTLES:
                found.pop((_SETTLES[kind], getattr(job, kind).seq), None)
        for command in step.commands if number < point else ():
            if (kind := str(command.WhichOneof("variant"))) in _SETTLES.values():
                found[kind, getattr(command, kind).seq] = (
                    command,
                    step.activation.timestamp.ToMicroseconds() / 1e6,
                )
            elif kind == "cancel_timer":
                found.pop(("start_timer", command.cancel_timer.seq), None)
    return found

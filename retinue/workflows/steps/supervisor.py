"""The `supervisor` step: plan, run the subtasks, then merge their results or plan again."""

from dataclasses import dataclass, replace
from typing import Any

from retinue.schemas.envelope import Error
from retinue.schemas.errors import Failure
from retinue.schemas.payloads.computations import Join
from retinue.schemas.team_file.steps import SupervisorStep
from retinue.schemas.values.value import NONE, Value, as_text
from retinue.workflows.agent.judging import ask_judge
from retinue.workflows.calls.earlier_writes import describe_writes, find_writes
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import describe_input
from retinue.workflows.policy.forms import Form
from retinue.workflows.policy.plans import PlanRules, Subtask, sort_subtasks
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Branch, FanOut, Frame, Job, Supervision, Track
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import join_values
from retinue.workflows.steps.fan_out import Branches, fan_out
from retinue.workflows.subteams import Delegation

_PLAN = '{"subtasks": [{"id", "worker", "input", "after": [ids]}]}'
_HOW = (
    "A worker sees only its subtask's `input`, and the results of those that it comes `after`. Your workers:"
)
_MERGE = "Merge your workers' `results` into your answer to the `task`. Cover each, and name any that failed."


async def supervise(step: SupervisorStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    progress = frame.progress = frame.progress or Supervision(track=Track(previous=frame.args))
    assert isinstance(progress, Supervision)
    return await _Supervisor(step, scope, progress, {"args": frame.args, "previous": previous}).run()


@dataclass(frozen=True)
class _Supervisor:
    step: SupervisorStep
    scope: Scope
    progress: Supervision
    visible: dict[str, Value]

    async def run(self) -> Value:
        scope, progress = self.scope, self.progress
        while True:
            if progress.fan is not None:
                await self._run_plan(progress.fan)
                reports = {
                    str(index): await self._report(job) for index, job in enumerate(progress.jobs.values())
                }
                progress.reports = await join_values(scope, Join(fields=reports, as_list=True))
                brief = await join_values(
                    scope, Join(fields={"task": self.visible["args"], "results": progress.reports})
                )
                progress.fan, progress.track = None, Track(previous=brief)
            turn, form = self._turn()
            result = await scope.run.perform(turn, scope, progress.track)
            if not (form.used or form.required):
                if self.step.subtasks_name in scope.definition.kept:
                    scope.names[self.step.subtasks_name] = progress.reports
                return result
            # A person may have given the plan, in answer to a hold.
            if reason := form.objection(result.data):
                raise Failure("invalid_output", f"the plan cannot run: {reason}")
            progress.plans += 1
            subtasks = sort_subtasks(result.data)
            progress.current = [subtask.id for subtask in subtasks]
            done = [write for job in progress.jobs.values() for write in job.writes]
            progress.jobs |= {it.id: Job(subtask=it, inherited=done) for it in subtasks}
            progress.fan = FanOut(tolerate=self.step.tolerate)

    def _turn(self) -> tuple[Assignment, Form]:
        step, progress, definition = self.step, self.progress, self.scope.definition
        agents = [definition.agents[name] for name in step.workers if isinstance(name, str)]
        teams = [definition.teams[path].team for _, path in step.teams()]
        schemas = {it.name: it.input_json_schema for it in teams}
        roster = [f"- {it.name}: {it.description}" for it in agents]
        for team in teams:
            takes = f" Its `input` must match {as_text(schemas[team.name])}" if schemas[team.name] else ""
            roster.append(f"- {team.name}: {team.description}{takes}")
        succeeded = [name for name, job in progress.jobs.items() if job.error is None]
        rules = PlanRules(
            {it.name: None for it in agents} | schemas, step.max_subtasks, progress.jobs, succeeded
        )

        form = Form("subtasks", rules.schema, rules.objection, required=not progress.plans)
        if not progress.plans:
            duty = [f"Split the task among your workers, and do none of it yourself. {_HOW}", *roster]
        elif progress.plans <= step.max_replans:
            duty = [
                _MERGE,
                f"Only if more work is needed, reply instead with {_PLAN}, with new ids. {_HOW}",
                *roster,
            ]
        else:
            duty = [_MERGE]
            form = Form(
                "subtasks", {"type": "object"}, lambda _: "you may plan no more, so answer", offered=False
            )
        return Assignment(
            id=f"({step.supervisor} #{progress.plans + 1})",
            agent=step.supervisor,
            duty="\n".join(duty),
            duty_varies=True,
            is_internal=True,
            form=form,
            visible=self.visible | {step.subtasks_name: progress.reports},
        ), form

    async def _run_plan(self, fan: FanOut) -> None:
        jobs = [self.progress.jobs[name] for name in self.progress.current]

        async def open_branch(_index: int) -> Branch:
            return Branch(track=Track(previous=NONE))

        async def run_branch(inner: Scope, index: int, branch: Branch) -> None:
            job = jobs[index]
            try:
                job.result = await self._run_subtask(inner, job, branch.track)
            except Failure as failure:
                if failure.is_final:
                    raise
                job.error, branch.has_failed = Error.of(failure), inner.definition.has_undo
                fan.failures.append({"step": job.subtask.id})
                inner.warn(
                    f"the subtask `{inner.path}/{job.subtask.id}` failed: {failure.code}: {failure.message}"
                )
            job.has_ended = True

        def paths(index: int) -> list[str]:
            return [f"{self.scope.path}/{jobs[index].subtask.id}"]

        count = len(jobs)
        await fan_out(
            self.scope, fan, Branches(count, count, open_branch, run_branch, lambda *_: self.step.id, paths)
        )

    async def _run_subtask(self, scope: Scope, job: Job, track: Track) -> Value:
        step, subtask = self.step, job.subtask
        if track.index == 0 and track.frame is None:
            track.previous = await self._await_input(scope, subtask)
        plan = Work(f"subtasks of {scope.path}", scope.frames[-1].started_at)
        scope = replace(scope.within(plan).within(self._work_of(job)), plan=plan, is_item=True)
        earlier = [
            self._work_of(other)
            for name, other in self.progress.jobs.items()
            if name not in self.progress.current
        ]
        paths = {scope.definition.teams[path].team.name: path for _, path in step.teams()}
        if subtask.worker not in paths:
            has_tools = bool(scope.definition.agents[subtask.worker].tools)
            assignment = Assignment(
                id=subtask.id,
                agent=subtask.worker,
                validator=step.validator,
                review=step.review,
                note=await describe_writes(scope, earlier) if has_tools else "",
                takes_over=earlier,
                receiver=step.supervisor,
            ).sent_by(step.supervisor)
            return await scope.run.perform(assignment, scope, track)

        result = await scope.run.perform(
            Delegation(id=subtask.id, team=paths[subtask.worker], takes_over=earlier), scope, track
        )
        return await self._validate(scope, job, step.validator, result) if step.validator else result

    def _work_of(self, job: Job) -> Work:
        return Work(
            f"subtask {job.subtask.id} of {self.scope.path}", self.scope.frames[-1].started_at, job.writes
        )

    async def _validate(self, scope: Scope, job: Job, validator: str, result: Value) -> Value:
        """Have the validator judge a sub-team's result.

        A team cannot resubmit, so a refusal goes straight to a person, or else to the supervisor.
        """
        subtask = job.subtask
        author = replace(scope, step=subtask.id, path=f"{scope.path}/{subtask.id}", agent=subtask.worker)
        if author.hold is None:
            work = {"input": await self._await_input(scope, subtask), "output": result}
            if not (reason := await ask_judge(author, validator, work, job.judgement)):
                return result
            message = f"`{validator}` did not pass the result of `{subtask.worker}`: {reason}"
            if not scope.holds_failures:
                raise Failure("validation_failed", message)
            sections = {"Its result": describe_input(scope, result)}
            headline = f"validation_failed: {message}"
            holds.open_hold(
                author,
                "failure",
                headline,
                sections,
                decisions=["resolve", "reject"],
                data_schema=holds.ANY_ANSWER,
            )
        return Value.of((await holds.await_decision(author)).data)

    async def _await_input(self, scope: Scope, subtask: Subtask) -> Value:
        awaited = {name: self.progress.jobs[name] for name in subtask.after}
        await scope.checkpoint(until=lambda: all(job.has_ended for job in awaited.values()))
        for name, job in awaited.items():
            if job.error is not None:
                raise Failure(job.error.code, f"it was not run, because `{name}` failed")
        if not awaited:
            return Value.of(subtask.input)
        results = await join_values(scope, Join(fields={name: job.result for name, job in awaited.items()}))
        return await join_values(
            scope, Join(mappings=[Value.of(subtask.given(None))], fields={"after": results})
        )

    async def _report(self, job: Job) -> Value:
        report: dict[str, Any] = job.subtask.model_dump(include={"id", "worker", "input"})
        report |= {"status": "failed" if job.error else "success", "result": None, "error": None}
        if job.error is None:
            return await join_values(
                self.scope, Join(mappings=[Value.of(report)], fields={"result": job.result})
            )
        found = await find_writes(self.scope, [self._work_of(job)])
        calls = [write.call if write.was_made else f"{write.call}: {write.told}" for write in found.writes]
        calls += [f"and {found.more:,} more"] if found.more else []
        made = {"calls_made": calls} if calls else {}
        return Value.of(report | {"error": f"{job.error.code}: {job.error.message}"} | made)

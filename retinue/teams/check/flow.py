"""Follows the flow as a task would, with shapes in place of values."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce, singledispatchmethod
from operator import or_
from typing import get_args

from retinue.schemas.base import Location, Mistake, moment
from retinue.schemas.bus import Header
from retinue.schemas.envelope import Envelope
from retinue.schemas.errors import ErrorCode, suggest
from retinue.schemas.payloads.effects import Effects
from retinue.schemas.team_file.contract import Dispatch
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.steps import (
    AgentStep,
    ApprovalStep,
    FailStep,
    ForEachStep,
    HandoffStep,
    ParallelStep,
    PublishStep,
    RepeatStep,
    RunStep,
    SleepStep,
    Step,
    SupervisorStep,
    SwitchStep,
    TeamStep,
    ToolStep,
    Until,
    WaitStep,
    visible_ids,
    walk,
)
from retinue.schemas.team_file.team import Team
from retinue.teams.check.agents import suggest_tool
from retinue.teams.check.expressions import ExpressionCheck
from retinue.teams.check.report import Report
from retinue.teams.check.secrets import advise_on_secrets, check_sensitive_paths, marked, with_secrets
from retinue.teams.expressions.inference import Context
from retinue.teams.expressions.secrets import Secret
from retinue.teams.expressions.shapes import (
    ANYTHING,
    TEXT,
    Shape,
    list_of,
    mapping_of,
    shape_of_model,
    shape_of_record,
    shape_of_schema,
)
from retinue.teams.tools.decorator import Tool

RESERVED_NAMES = (
    "input",
    "args",
    "previous",
    "item",
    "output",
    "outcome",
    "call",
    "failures",
    "header",
    "loop",
    "range",
)

_FAILURE = mapping_of({"step": TEXT, "code": replace(TEXT, choices=get_args(ErrorCode)), "message": TEXT})
_APPROVAL = mapping_of(
    dict.fromkeys(["hold_id", "decision", "by"], TEXT) | {"note": TEXT.maybe("it is optional")}
)

_DISPATCH = shape_of_model(Dispatch)
_HEADER = shape_of_model(Header).maybe("a task may be started without a message")
_SUBTASKS = list_of(
    mapping_of(
        dict.fromkeys(["id", "worker", "status"], TEXT)
        | {"error": TEXT.or_none()}
        | dict.fromkeys(["input", "result"], ANYTHING)
    )
)

Outcome = tuple[Shape, dict[str, Shape]] | None
"""A step's result, and the results of the steps inside it by id. None if the step always fails."""


class FlowCheck(ExpressionCheck):
    def __init__(
        self,
        team: Team,
        tools: dict[str, Tool],
        outputs: dict[str, JsonSchema | None],
        sub_teams: dict[str, tuple[Definition, Shape]],
        report: Report,
        *,
        trusts_annotations: bool = True,
    ) -> None:
        super().__init__(team, tools, outputs, report)
        self._sub_teams = sub_teams
        self._trusts_annotations = trusts_annotations

    def check(self, input_schema: JsonSchema | None) -> Shape:
        """Check the flow, and return the shape of the task's result."""
        result = self._follow(input_schema)
        if self.certain_faults:
            self._report_certain_faults(input_schema)
        return result

    def _report_certain_faults(self, input_schema: JsonSchema | None) -> None:
        """Nothing holds a tool to its return annotation, so a fault that rests on one is only advice."""
        doubting = FlowCheck(
            self._team, self._tools, self._outputs, self._sub_teams, Report([]), trusts_annotations=False
        )
        doubting._follow(input_schema)
        proven = {fault.at for fault in doubting.certain_faults}
        for fault in self.certain_faults:
            if fault.at in proven:
                self._report.error(fault.at, fault.problem, fault.remedy)
            else:
                self._report_types([fault.doubted()], ())

    def _follow(self, input_schema: JsonSchema | None) -> Shape:
        team = self._team
        task_input = marked(shape_of_schema(input_schema or {}), "input", team)
        start = Context(dict.fromkeys(["input", "args", "previous"], task_input), self._hidden_names())
        tenant = {} if _has_own_tenant(team) else {"tenant": TEXT}
        start = start.with_names(dispatch=_DISPATCH, **tenant)
        start = start.with_names(header=_HEADER) if team.subscribe else start
        for _, name in team.consulted_agents():
            self._answer_of(name, start.with_names(args=ANYTHING, previous=ANYTHING))
        self._infer(team.exclusive, Context({"input": task_input} | tenant), ("exclusive",))
        for key, names in (("subscribe", {}), ("cancel_on", {"input": task_input})):
            for index, rule in enumerate(getattr(team, key)):
                self._infer(rule.when, Context(names | {"message": ANYTHING}), (key, index, "when"))

        end, named = self._after(team.flow, start, ("flow",)) or (start.with_names(previous=ANYTHING), {})
        result = end.names["previous"] if team.output is None else self._infer(team.output, end, ("output",))
        named = _maybe(self._declared(team.flow) | named, "the task may have failed before it")
        self._check_secrets(task_input)
        if team.fallback is not None:
            result |= self._answer_of(team.fallback, start.with_names(**named))
        if team.finally_:
            outcome = self._outcome(result)
            self._sequence(
                team.finally_, start.with_names(**named, outcome=outcome, previous=outcome), ("finally",)
            )
        # The workflow takes `tenant` for a step's result if it is listed here, and otherwise for the task's.
        self.read.difference_update(tenant)
        return result

    def _outcome(self, result: Shape) -> Shape:
        schema = Envelope.model_json_schema()
        schema["$defs"]["Answer"]["properties"]["decision"]["enum"] = ["reject", "timeout"]
        specs = [
            *self._specs.values(),
            *(spec for below, _ in self._sub_teams.values() for spec in below.acting_tools()),
        ]
        tool = replace(TEXT, choices=tuple(sorted({spec.name for spec in specs if spec.acts})))
        return mapping_of(
            dict(shape_of_record(schema).fields)
            | dict.fromkeys(Effects().for_outcome, list_of(tool))
            | {"data": result.maybe("the task may have failed")}
        )

    def _check_secrets(self, task_input: Shape) -> None:
        team = self._team
        steps = (step for _, step in team.steps() if isinstance(step, AgentStep | ToolStep | WaitStep))
        known = {"input": task_input} | {step.id: self._declared_result(step) for step in steps}
        check_sensitive_paths(team, known, self._report)
        for at, name in ((("fallback",), team.fallback), (("conversation", "gate"), team.conversation.gate)):
            if name is not None:
                remedy = f"remove `{at[-1]}`, which gets the whole input"
                advise_on_secrets(task_input, f"`{name}`", at, self._report, remedy)

    def _hidden_names(self) -> dict[str, str]:
        hidden = {
            "item": "use it inside a `for_each`",
            "outcome": "use it in `finally`",
            "header": "use it in a team that has `subscribe`",
        }
        for _, step in self._team.steps():
            hidden.setdefault(step.id, "that step has not finished yet, so move this one after it")
            if isinstance(step, AgentStep) and step.id != step.agent:
                hidden.setdefault(step.agent, "use the `id` of the step in which that agent works")
        hidden.setdefault("tenant", "an agent has that name, so rename it to read the task's tenant")
        return hidden

    def _declared(self, steps: Sequence[Step]) -> dict[str, Shape]:
        """The results of some steps, as far as they are known without following the flow."""
        shapes = {step.id: self._declared_result(step) for _, step in walk(steps)}
        return {name: shapes.get(name, _SUBTASKS) for name in visible_ids(steps)}

    def _declared_result(self, step: Step) -> Shape:
        if isinstance(step, AgentStep | SupervisorStep):
            return marked(self._output_of(step.subject), step.id, self._team)
        if isinstance(step, TeamStep | ToolStep) and not self._trusts_annotations:
            return ANYTHING
        if isinstance(step, TeamStep):
            return self._sub_teams[step.team][1]
        if isinstance(step, ToolStep) and (spec := self._specs.get(step.tool)):
            result = marked(shape_of_schema(spec.returns, has_defaults=True), step.id, self._team)
            return with_secrets(result, Secret(f"the result of `{spec.name}`")) if spec.sensitive else result
        if isinstance(step, WaitStep):
            # A faulty schema has been reported already.
            with suppress(Mistake):
                data = marked(shape_of_schema(step.data_json_schema), step.id, self._team)
                return data.maybe("it may time out") if step.on_timeout == "continue" else data
        return _APPROVAL if isinstance(step, ApprovalStep) else ANYTHING

    def _sequence(self, steps: Sequence[Step], context: Context, at: Location) -> Outcome:
        ending = self._after(steps, context, at)
        return ending and (ending[0].names["previous"], ending[1])

    def _after(
        self, steps: Sequence[Step], context: Context, at: Location
    ) -> tuple[Context, dict[str, Shape]] | None:
        """What is known once some steps have run, and their results by id. None if one always fails."""
        named: dict[str, Shape] = {}
        for index, step in enumerate(steps):
            here = (*at, index)
            self._infer(step.when, context, (*here, "when"))
            inner = context.assuming(step.when)
            source = "{{ previous }}" if step.input is None else step.input
            args = self._infer(source, inner, (*here, "input"))
            for receiver in self._models_given_the_input(step):
                advise_on_secrets(args, receiver, (*here, "input"), self._report)
            outcome = self._step(step, inner.with_names(args=args), here)

            if outcome is not None:
                result, inside = outcome
                inside = {step.id: result} | inside
            elif step.when is None:
                if index + 1 < len(steps):
                    self._report.error(
                        (*at, index + 1), "this step can never run", "the one before always fails"
                    )
                return None
            else:
                result, inside = context.names["previous"], self._declared([step])
                context = context.assuming(step.when, False)
            if step.when is not None:
                result |= context.names["previous"]
                inside = _maybe(inside, "its step may be skipped")
            named |= inside
            context = context.with_names(**inside, previous=result)
            if private := [inner.id for _, inner in walk([step]) if inner.id not in inside]:
                remedy = "it belongs to one item of a `for_each`, so read the list that the `for_each` gives"
                context = _hiding(context, private, remedy)
        return context, named

    def _models_given_the_input(self, step: Step) -> list[str]:
        if isinstance(step, TeamStep):
            below = self._sub_teams[step.team][0]
            has_agents = any(member.team.agents for member in below.family())
            return [f"any agent that `{below.team.name}` shows it to"] if has_agents else []
        return [] if isinstance(step, RunStep) else [f"`{name}`" for _, name in step.agents()][:1]

    def _body(self, steps: Sequence[Step], context: Context, at: Location) -> Outcome:
        return self._sequence(steps, context.with_names(previous=context.names["args"]), at)

    @singledispatchmethod
    def _step(self, step: Step, context: Context, at: Location) -> Outcome:
        raise NotImplementedError(step.kind)

    @_step.register
    def _agent(self, step: AgentStep, context: Context, at: Location) -> Outcome:
        if step.agent not in self._agents:
            return ANYTHING, {}
        _, agent = self._agents[step.agent]
        granted = [grant.tool for grant in agent.tools]
        for position, name in enumerate(step.requires):
            if name not in granted:
                add = "add it to that agent's `tools`"
                remedy = add if name in self._tools else suggest(name, granted, add)
                problem = f"the step requires `{name}`, which `{agent.name}` is not granted"
                self._report.error((*at, "requires", position), problem, remedy)
        if step.requires and agent.max_turns == 1:
            problem = f"`{agent.name}` cannot both call `{step.requires[0]}` and answer in one turn"
            self._report.error((*at, "requires"), problem, "raise its `max_turns`")
        self._infer(step.action, context, (*at, "action"))
        self._infer(step.urgent, context, (*at, "urgent"))
        output = marked(self._answer_of(step.agent, context), step.id, self._team)
        self._check_judges(step, output, context, at)
        return output, {}

    @_step.register
    def _supervisor(self, step: SupervisorStep, context: Context, at: Location) -> Outcome:
        subtask = context.with_names(args=ANYTHING, previous=ANYTHING)
        outputs = [
            self._answer_of(worker, subtask) if isinstance(worker, str) else ANYTHING
            for worker in step.workers
        ]
        self._check_judges(step, reduce(or_, outputs), subtask, at)
        named = {step.subtasks_name: _SUBTASKS}
        return self._answer_of(step.supervisor, context.with_names(**named)), named

    @_step.register
    def _handoff(self, step: HandoffStep, context: Context, at: Location) -> Outcome:
        return reduce(or_, [self._answer_of(name, context) for name in step.handoff]), {}

    @_step.register
    def _code(self, step: RunStep, context: Context, at: Location) -> Outcome:
        for index, grant in enumerate(step.tools):
            self._check_grant(grant, context, (*at, "tools", index))
        for name in step.may_ask:
            self._answer_of(name, context.with_names(args=ANYTHING, previous=ANYTHING))
        return self._declared_result(step), {}

    @_step.register
    def _sub_team(self, step: TeamStep, context: Context, at: Location) -> Outcome:
        self._check_team_input(self._sub_teams[step.team][0].team, context.names["args"], at)
        return self._declared_result(step), {}

    @_step.register
    def _publish(self, step: PublishStep, context: Context, at: Location) -> Outcome:
        self._infer(step.context, context, (*at, "context"))
        self._infer(step.key, context, (*at, "key"))
        return mapping_of({"id": TEXT, "topic": TEXT}), {}

    @_step.register
    def _wait(self, step: WaitStep, context: Context, at: Location) -> Outcome:
        self._infer(step.key, context, (*at, "key"))
        return self._declared_result(step), {}

    @_step.register
    def _sleep(self, step: SleepStep, context: Context, at: Location) -> Outcome:
        if isinstance(step.sleep, Until):
            self._infer(step.sleep.until, context, (*at, "sleep", "until"))
            with self._report.catching((*at, "sleep", "until")):
                if "{{" not in step.sleep.until:
                    moment(step.sleep.until)
        return context.names["args"], {}

    @_step.register
    def _tool(self, step: ToolStep, context: Context, at: Location) -> Outcome:
        if (spec := self._specs.get(step.tool)) is None:
            remedy = suggest_tool(step.tool, self._specs)
            self._report.error((*at, "tool"), f"unknown tool `{step.tool}`", remedy)
            return ANYTHING, {}
        self._check_arguments(step, spec, context, at)
        return self._declared_result(step), {}

    @_step.register
    def _parallel(self, step: ParallelStep, context: Context, at: Location) -> Outcome:
        inside = [inner.id for branch in step.parallel for _, inner in walk(branch)]
        context = _hiding(context, inside, "that step runs at the same time or later, so read it afterwards")
        named: dict[str, Shape] = {}
        for key, branch in step.bodies():
            # Hide the sibling branches. Inside a `repeat`, their results from the round before would be
            # replaced mid-way.
            siblings = set(inside) - {inner.id for _, inner in walk(branch)}
            own = replace(context, names={k: v for k, v in context.names.items() if k not in siblings})
            outcome = self._body(branch, own, (*at, *key))
            named |= self._declared(branch) if outcome is None else outcome[1]
        if step.tolerate:
            named = _maybe(named, "its failure is tolerated")
        self.read.update(step.members)
        fields = {member: named[member] for member in step.members}
        return mapping_of(fields | ({"failures": list_of(_FAILURE)} if step.tolerate else {})), named

    @_step.register
    def _switch(self, step: SwitchStep, context: Context, at: Location) -> Outcome:
        outcomes = []
        for index, (case, (key, steps)) in enumerate(zip(step.switch, step.bodies(), strict=True)):
            if case.when is None and index + 1 < len(step.switch):
                self._report.error((*at, "switch", index + 1), "this case can never run", "put `else` last")
            self._infer(case.when, context, (*at, "switch", index, "when"))
            outcomes.append(self._body(steps, context.assuming(case.when), (*at, *key)))
            context = context.assuming(case.when, False)
        if step.switch[-1].when is not None:
            outcomes.append((context.names["previous"], {}))
        continuing = [outcome for outcome in outcomes if outcome is not None]
        if not continuing:
            return None
        reason = "its case may not be taken"
        named = _maybe(self._declared([inner for case in step.switch for inner in case.steps]), reason)
        for _, inside in continuing:
            named |= inside if len(continuing) == 1 else _maybe(inside, reason)
        return reduce(or_, (result for result, _ in continuing)), named

    @_step.register
    def _for_each(self, step: ForEachStep, context: Context, at: Location) -> Outcome:
        item = self._check_list(step.for_each, context, (*at, "for_each"))
        outcome = self._sequence(step.do, context.with_names(item=item, previous=item), (*at, "do"))
        result = ANYTHING if outcome is None else outcome[0]
        return list_of(result.maybe("its failure is tolerated") if step.tolerate else result), {}

    @_step.register
    def _repeat(self, step: RepeatStep, context: Context, at: Location) -> Outcome:
        earlier = _maybe(self._declared(step.repeat), "in the first round its step has not run yet")
        last = step.repeat[-1]
        passes_on = isinstance(last, ApprovalStep) or last.when is not None
        previous = context.names["args"] | (ANYTHING if passes_on else self._declared_result(last))
        outcome = self._sequence(
            step.repeat, context.with_names(**earlier, previous=previous), (*at, "repeat")
        )
        if outcome is not None:
            self._infer(step.until, context.with_names(**outcome[1], previous=outcome[0]), (*at, "until"))
        return outcome

    @_step.register
    def _approval(self, step: ApprovalStep, context: Context, at: Location) -> Outcome:
        self._infer(step.approval, context, (*at, "approval"))
        return context.names["previous"], {step.id: _APPROVAL}

    @_step.register
    def _fail(self, step: FailStep, context: Context, at: Location) -> Outcome:
        self._infer(step.fail, context, (*at, "fail"))
        return None


def _has_own_tenant(team: Team) -> bool:
    """Release 0.1.0 let a step or an agent be named `tenant`, so the name cannot be reserved."""
    return "tenant" in (*(agent.name for agent in team.agents), *(step.id for _, step in team.steps()))


def _maybe(named: dict[str, Shape], reason: str) -> dict[str, Shape]:
    return {name: shape.maybe(reason) for name, shape in named.items()}


def _hiding(context: Context, names: Sequence[str], remedy: str) -> Context:
    return replace(context, hidden={**context.hidden, **dict.fromkeys(names, remedy)})

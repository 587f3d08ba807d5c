"""Follows the flow as a task would, with shapes in place of values."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce, singledispatchmethod
from operator import or_
from typing import get_args

from retinue.schemas.base import Location, Template
from retinue.schemas.definition import ToolSpec
from retinue.schemas.envelope import Envelope
from retinue.schemas.errors import ErrorCode, suggest
from retinue.schemas.fields import JsonSchema, json_schema
from retinue.schemas.steps import (
    AgentStep,
    ApprovalStep,
    FailStep,
    ForEachStep,
    ParallelStep,
    RepeatStep,
    Step,
    SwitchStep,
    ToolStep,
    visible_ids,
    walk,
)
from retinue.schemas.team import Agent, Team
from retinue.teams.check.agents import DECLARE_A_TOOL
from retinue.teams.check.report import Report
from retinue.teams.expressions.inference import Context, infer
from retinue.teams.expressions.shapes import ANYTHING, TEXT, Shape, list_of, mapping_of, shape_of_schema
from retinue.teams.expressions.syntax import names_in

RESERVED_NAMES = (
    "input",
    "args",
    "previous",
    "item",
    "output",
    "outcome",
    "call",
    "failures",
    "loop",
    "range",
)

_FAILURE = mapping_of({"step": TEXT, "code": Shape("text", choices=get_args(ErrorCode)), "message": TEXT})
_APPROVAL = mapping_of(
    dict.fromkeys(["hold_id", "decision", "by"], TEXT) | {"note": TEXT.maybe("it is optional")}
)

# What pydantic can make of an argument. Text may spell a number, but a number is never text.
_CONVERTS_TO = {
    "a mapping": ("a mapping",),
    "a list": ("a list",),
    "text": ("text", "a number", "true or false"),
    "a number": ("a number", "true or false"),
    "true or false": ("a number", "true or false"),
}

Outcome = tuple[Shape, dict[str, Shape]] | None
"""A result and the results of the steps inside, by id. None where the task always fails."""


class FlowCheck:
    def __init__(
        self, team: Team, tools: dict[str, ToolSpec], outputs: dict[str, JsonSchema | None], report: Report
    ) -> None:
        self.read: set[str] = set()
        """The names that something reads."""
        self._team = team
        self._tools = tools
        self._outputs = outputs
        self._report = report
        self._agents = {agent.name: (index, agent) for index, agent in enumerate(team.agents)}

    def check(self, input_schema: JsonSchema | None) -> None:
        task_input = ANYTHING if input_schema is None else shape_of_schema(input_schema)
        start = Context(dict.fromkeys(["input", "args", "previous"], task_input), self._out_of_reach())
        for _, name in self._team.asides():
            if name in self._agents:
                step = AgentStep(agent=name)
                self._step(step, start.seeing(args=ANYTHING, previous=ANYTHING), ())
        result, named = self._sequence(self._team.flow, start, ("flow",)) or (ANYTHING, {})
        if self._team.output is not None:
            result = self._infer(self._team.output, start.seeing(**named, previous=result), ("output",))
        if self._team.finally_:
            fields = dict(shape_of_schema(Envelope.model_json_schema()).fields or {})
            outcome = mapping_of(fields | {"data": result.maybe("the task may have failed")})
            named = _maybe(self._declared(self._team.flow) | named, "the task may have failed before it")
            context = start.seeing(**named, outcome=outcome, previous=outcome)
            self._sequence(self._team.finally_, context, ("finally",))

    def _out_of_reach(self) -> dict[str, str]:
        hidden = {"item": "use it inside a `for_each`", "outcome": "use it in `finally`"}
        for _, step in self._team.steps():
            hidden.setdefault(step.id, "that step has not finished yet, so move this one after it")
            if isinstance(step, AgentStep) and step.id != step.agent:
                hidden.setdefault(step.agent, "use the `id` of the step in which that agent works")
        return hidden

    def _infer(self, template: Template, context: Context, at: Location) -> Shape:
        with self._report.catching(at):
            shape = infer(template, context)
            self.read.update(names_in(template))
            return shape
        return ANYTHING

    def _declared(self, steps: Sequence[Step]) -> dict[str, Shape]:
        """The results of some steps, as far as they are known without following the flow."""
        by_id = {step.id: step for _, step in walk(steps)}
        return {step_id: self._declared_result(by_id[step_id]) for step_id in visible_ids(steps)}

    def _declared_result(self, step: Step) -> Shape:
        if isinstance(step, AgentStep) and step.agent in self._outputs:
            schema = self._outputs[step.agent]
            return TEXT if schema is None else shape_of_schema(schema)
        if isinstance(step, ToolStep) and step.tool in self._tools:
            return shape_of_schema(self._tools[step.tool].returns)
        return _APPROVAL if isinstance(step, ApprovalStep) else ANYTHING

    def _sequence(self, steps: Sequence[Step], context: Context, at: Location) -> Outcome:
        named: dict[str, Shape] = {}
        for index, step in enumerate(steps):
            here = (*at, index)
            self._infer(step.when, context, (*here, "when"))
            inner = context.given(step.when)
            source = "{{ previous }}" if step.input is None else step.input
            args = self._infer(source, inner, (*here, "input"))
            outcome = self._step(step, inner.seeing(args=args), here)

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
                context = context.given(step.when, False)
            if step.when is not None:
                result |= context.names["previous"]
                inside = _maybe(inside, "its step may be skipped")
            named |= inside
            context = context.seeing(**inside, previous=result)
            if private := [inner.id for _, inner in walk([step]) if inner.id not in inside]:
                remedy = "it belongs to one item of a `for_each`, so read the list that the `for_each` gives"
                context = _hiding(context, private, remedy)
        return context.names["previous"], named

    def _body(self, steps: Sequence[Step], context: Context, at: Location) -> Outcome:
        return self._sequence(steps, context.seeing(previous=context.names["args"]), at)

    @singledispatchmethod
    def _step(self, step: Step, context: Context, at: Location) -> Outcome:
        raise NotImplementedError(step.kind)

    @_step.register
    def _agent(self, step: AgentStep, context: Context, at: Location) -> Outcome:
        if step.agent not in self._agents:
            remedy = suggest(step.agent, self._agents, "add it to `agents`")
            self._report.error((*at, "agent"), f"unknown agent `{step.agent}`", remedy)
            return ANYTHING, {}
        index, agent = self._agents[step.agent]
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
        output = self._declared_result(step)
        self._agent_expressions(agent, output, context, ("agents", index))
        return output, {}

    def _agent_expressions(self, agent: Agent, output: Shape, context: Context, at: Location) -> None:
        def one_of(expression: str, inner: Location) -> JsonSchema:
            self._list(expression, context, (*at, "output_schema", *inner))
            return {}

        self._infer(agent.instructions, context, (*at, "instructions"))
        if agent.output_schema is not None:
            json_schema(agent.output_schema, one_of=one_of)
        for index, grant in enumerate(agent.tools):
            for name, bound in grant.bind.items():
                self._infer(bound, context, (*at, "tools", index, "bind", name))
            call = (
                shape_of_schema(self._tools[grant.tool].parameters) if grant.tool in self._tools else ANYTHING
            )
            self._infer(grant.approval, context.seeing(call=call), (*at, "tools", index, "approval"))
        self._infer(agent.breaker.freeze_when, context.seeing(output=output), (*at, "breaker", "freeze_when"))
        for index, check in enumerate(agent.checks):
            self._infer(check, context.seeing(output=output), (*at, "checks", index))

    def _list(self, template: Template, context: Context, at: Location) -> Shape:
        """Check that a template gives a list, and return the shape of an item."""
        shape = self._infer(template, context, at)
        if shape.kind not in ("a list", "anything"):
            self._report.error(at, f"`{at[-1]}` is given {shape.kind}", "give it a list")
        elif shape.absent:
            self._report.error(at, f"the list may be none, because {shape.absent}", "add `| default([])`")
        return shape.item or ANYTHING

    @_step.register
    def _tool(self, step: ToolStep, context: Context, at: Location) -> Outcome:
        if (spec := self._tools.get(step.tool)) is None:
            remedy = suggest(step.tool, self._tools, DECLARE_A_TOOL)
            self._report.error((*at, "tool"), f"unknown tool `{step.tool}`", remedy)
            return ANYTHING, {}
        written = step.input if isinstance(step.input, dict) else {}
        unknown = [name for name in written if name not in spec.parameter_names]
        for name in unknown:
            remedy = suggest(name, spec.parameter_names)
            self._report.error((*at, "input", name), f"`{spec.name}` has no parameter `{name}`", remedy)
        args = context.names["args"]
        if args.kind in ("anything", "a mapping"):
            missing = [name for name in spec.required if args.fields is not None and name not in args.fields]
        else:
            missing = [] if spec.sole_parameter else spec.required
        if missing and not unknown:
            problem = f"`{spec.name}` needs `{missing[0]}`, which this step's input does not have"
            self._report.error((*at, "input"), problem, f"give it, as in `input: {{{missing[0]}: …}}`")
        for name, wanted in (shape_of_schema(spec.parameters).fields or {}).items():
            given = (args.fields or {}).get(name, ANYTHING)
            # JSON Schema calls a date text, and pydantic makes one of a number too.
            if "format" in spec.parameters["properties"][name]:
                continue
            if wanted.kind not in ("anything", *_CONVERTS_TO.get(given.kind, [wanted.kind])):
                problem = f"`{spec.name}` takes {wanted.kind} as `{name}`, and is given {given.kind}"
                self._report.error((*at, "input", name), problem, "convert it, or give another value")
        return self._declared_result(step), {}

    @_step.register
    def _parallel(self, step: ParallelStep, context: Context, at: Location) -> Outcome:
        inside = [inner.id for branch in step.parallel for _, inner in walk(branch)]
        context = _hiding(context, inside, "that step runs at the same time or later, so read it afterwards")
        named: dict[str, Shape] = {}
        for key, branch in step.bodies():
            # Inside a `repeat`, a sibling's result of the round before would be replaced mid-way.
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
            outcomes.append(self._body(steps, context.given(case.when), (*at, *key)))
            context = context.given(case.when, False)
        if step.switch[-1].when is not None:
            outcomes.append((context.names["previous"], {}))
        ways_on = [outcome for outcome in outcomes if outcome is not None]
        if not ways_on:
            return None
        reason = "its case may not be taken"
        named = _maybe(self._declared([inner for case in step.switch for inner in case.steps]), reason)
        for _, inside in ways_on:
            named |= inside if len(ways_on) == 1 else _maybe(inside, reason)
        return reduce(or_, (result for result, _ in ways_on)), named

    @_step.register
    def _for_each(self, step: ForEachStep, context: Context, at: Location) -> Outcome:
        item = self._list(step.for_each, context, (*at, "for_each"))
        outcome = self._sequence(step.do, context.seeing(item=item, previous=item), (*at, "do"))
        result = ANYTHING if outcome is None else outcome[0]
        return list_of(result.maybe("its failure is tolerated") if step.tolerate else result), {}

    @_step.register
    def _repeat(self, step: RepeatStep, context: Context, at: Location) -> Outcome:
        earlier = _maybe(self._declared(step.repeat), "in the first round its step has not run yet")
        last = step.repeat[-1]
        previous = context.names["args"] | (
            ANYTHING if isinstance(last, ApprovalStep) else self._declared_result(last)
        )
        outcome = self._sequence(step.repeat, context.seeing(**earlier, previous=previous), (*at, "repeat"))
        if outcome is not None:
            self._infer(step.until, context.seeing(**outcome[1], previous=outcome[0]), (*at, "until"))
        return outcome

    @_step.register
    def _approval(self, step: ApprovalStep, context: Context, at: Location) -> Outcome:
        self._infer(step.approval, context, (*at, "approval"))
        return context.names["previous"], {step.id: _APPROVAL}

    @_step.register
    def _fail(self, step: FailStep, context: Context, at: Location) -> Outcome:
        self._infer(step.fail, context, (*at, "fail"))
        return None


def _maybe(named: dict[str, Shape], reason: str) -> dict[str, Shape]:
    return {name: shape.maybe(reason) for name, shape in named.items()}


def _hiding(context: Context, names: Sequence[str], remedy: str) -> Context:
    return replace(context, hidden={**context.hidden, **dict.fromkeys(names, remedy)})

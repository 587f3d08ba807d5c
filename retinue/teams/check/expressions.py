"""Checks the input and the expressions of one agent, tool or sub-team, at one place in a flow."""

from collections.abc import Iterable
from dataclasses import replace

from retinue.schemas.base import Location, Template
from retinue.schemas.errors import suggest
from retinue.schemas.team_file.agent import Agent, Grant
from retinue.schemas.team_file.contract import ENGINE_FIELDS
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.team_file.fields import JsonSchema, json_schema
from retinue.schemas.team_file.steps import Judged, ToolStep
from retinue.schemas.team_file.team import Team
from retinue.teams.check.arguments import fault_of_input, faults_of_bind, faults_of_step
from retinue.teams.check.report import Report
from retinue.teams.check.secrets import IN_INSTRUCTIONS, advise_on_secrets
from retinue.teams.expressions.inference import Context, infer
from retinue.teams.expressions.library import expect
from retinue.teams.expressions.operations import TypeFault, result_types
from retinue.teams.expressions.shapes import ANYTHING, TEXT, Shape, mapping_of, shape_of_schema
from retinue.teams.expressions.syntax import names_in
from retinue.teams.tools.decorator import Tool


class ExpressionCheck:
    def __init__(
        self, team: Team, tools: dict[str, Tool], outputs: dict[str, JsonSchema | None], report: Report
    ) -> None:
        self.read: set[str] = set()
        """The names that some expression reads."""
        self.certain_faults: list[TypeFault] = []
        """The type faults that no value escapes, if each tool returns what its annotation says."""
        self._team = team
        self._tools = tools
        self._specs = {name: tool.spec for name, tool in sorted(tools.items())}
        self._outputs = outputs
        self._report = report
        self._agents = {agent.name: (index, agent) for index, agent in enumerate(team.agents)}

    def _infer(self, template: Template, context: Context, at: Location, *, may_fail: bool = False) -> Shape:
        """`may_fail` is for an expression whose failure the engine takes for the cautious answer."""
        faults: list[TypeFault] = []
        with self._report.catching(at):
            shape = infer(template, replace(context, faults=faults))
            self.read.update(names_in(template))
            self._report_types([fault.doubted() if may_fail else fault for fault in faults], at)
            return shape
        return ANYTHING

    def _report_types(self, faults: Iterable[TypeFault | None], at: Location) -> None:
        for fault in filter(None, faults):
            if fault.is_certain:
                self.certain_faults.append(replace(fault, at=(*at, *fault.at)))
            else:
                self._report.warn((*at, *fault.at), fault.problem, fault.remedy, "wrong_type")

    def _output_of(self, name: str) -> Shape:
        if (schema := self._outputs.get(name, {})) is None:
            return TEXT
        shape = shape_of_schema(schema)
        # Two actions may give one field different types, and the agent's schema has only the last.
        for state, action, _ in self._agents[name][1].actions() if schema else ():
            own = shape_of_schema(json_schema(self._agents[name][1].answer_spec(state, action))).fields
            merged = {
                key: part | shape.fields.get(key, part)
                for key, part in own.items()
                if key not in ENGINE_FIELDS
            }
            shape = replace(shape, fields={**shape.fields, **merged})
        return shape

    def _answer_of(self, name: str, context: Context) -> Shape:
        if name in self._agents:
            index, agent = self._agents[name]
            self._check_agent_expressions(agent, self._output_of(name), context, ("agents", index))
        return self._output_of(name)

    def _check_judges(self, step: Judged, output: Shape, context: Context, at: Location) -> None:
        work = mapping_of({"input": context.names["args"], "output": output})
        for key, name in step.judges():
            self._answer_of(name, context.with_names(args=work, previous=work))
            advise_on_secrets(work, f"`{name}`", (*at, *key), self._report, "judge the step with `checks`")
        if step.review is not None:
            self._infer(
                step.review.risk, context.with_names(output=output), (*at, "review", "risk"), may_fail=True
            )

    def _check_agent_expressions(self, agent: Agent, output: Shape, context: Context, at: Location) -> None:
        def one_of(expression: str, inner: Location) -> JsonSchema:
            here = (*at, "output_schema", *inner)
            choice = self._check_list(expression, context, here)
            advise_on_secrets(choice, f"`{agent.name}`", here, self._report, "leave it out of the list")
            return {}

        instructions = self._infer(agent.instructions, context, (*at, "instructions"))
        advise_on_secrets(
            instructions, f"`{agent.name}`", (*at, "instructions"), self._report, IN_INSTRUCTIONS
        )
        if agent.answer_spec() is not None:
            json_schema(agent.answer_spec(), one_of=one_of)
        for index, rule in enumerate(agent.rules):
            self._infer(rule.check, context.with_names(output=output), (*at, "rules", index, "check"))
        for index, grant in enumerate(agent.tools):
            self._check_grant(grant, context, (*at, "tools", index))
        self._infer(
            agent.breaker.freeze_when, context.with_names(output=output), (*at, "breaker", "freeze_when")
        )
        for index, check in enumerate(agent.checks):
            self._infer(check, context.with_names(output=output), (*at, "checks", index))

    def _check_grant(self, grant: Grant, context: Context, at: Location) -> None:
        bound = {
            name: self._infer(source, context, (*at, "bind", name)) for name, source in grant.bind.items()
        }
        call = ANYTHING
        if tool := self._tools.get(grant.tool):
            self._report_types(faults_of_bind(tool, mapping_of(bound)), (*at, "bind"))
            call = shape_of_schema(tool.spec.parameters, has_defaults=True)
        self._infer(grant.approval, context.with_names(call=call), (*at, "approval"), may_fail=True)

    def _check_list(self, template: Template, context: Context, at: Location) -> Shape:
        """Check that a template gives a list, and return the shape of an item."""
        shape = self._infer(template, context, at)
        if shape.kind not in ("a list", "anything"):
            self._report.error(at, f"`{at[-1]}` is given {shape.kind}", "give it a list")
        elif shape.absent:
            self._report.error(at, f"the list may be none, because {shape.absent}", "add `| default([])`")
        else:
            faults: list[TypeFault] = []
            result_types(f"`{at[-1]}`", lambda items: expect(items, list), [shape], faults)
            self._report_types(faults, at)
        return replace(shape.any_item(), secrets=shape.secrets)

    def _check_arguments(self, step: ToolStep, spec: ToolSpec, context: Context, at: Location) -> None:
        written = step.input if isinstance(step.input, dict) else {}
        unknown = [name for name in written if name not in spec.parameter_names]
        for name in unknown:
            remedy = suggest(name, spec.parameter_names)
            self._report.error((*at, "input", name), f"`{spec.name}` has no parameter `{name}`", remedy)
        args = context.names["args"]
        if args.kind in ("anything", "a mapping"):
            missing = _missing_from(args, spec.required)
        else:
            missing = [] if spec.sole_parameter else spec.required
        if missing and not unknown:
            self._report_missing(spec.name, missing[0], at)
        faults = faults_of_step(self._tools[step.tool], args)
        self._report_types((fault for fault in faults if fault.at[0] not in missing), (*at, "input"))

    def _check_team_input(self, team: Team, given: Shape, at: Location) -> None:
        schema = team.input_json_schema
        wanted = shape_of_schema(schema).kind
        if "anything" not in (wanted, given.kind) and wanted != given.kind:
            self._report.error(
                (*at, "input"), f"`{team.name}` takes {wanted}, and is given {given.kind}", "set `input`"
            )
        elif missing := _missing_from(given, schema.get("required", ())):
            self._report_missing(team.name, missing[0], at)
        else:
            self._report_types([fault_of_input(team, given)], (*at, "input"))

    def _report_missing(self, receiver: str, name: str, at: Location) -> None:
        problem = f"`{receiver}` needs `{name}`, which this step's input does not have"
        self._report.error((*at, "input"), problem, f"give it, as in `input: {{{name}: …}}`")


def _missing_from(given: Shape, required: Iterable[str]) -> list[str]:
    return [name for name in required if given.declared_fields is not None and name not in given.fields]

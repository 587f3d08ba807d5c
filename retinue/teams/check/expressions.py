"""Checks the input and the expressions of one agent, tool or sub-team, at one place in a flow."""

from retinue.schemas.base import Location, Template
from retinue.schemas.errors import suggest
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.team_file.fields import JsonSchema, json_schema
from retinue.schemas.team_file.steps import Judged, ToolStep
from retinue.schemas.team_file.team import Team
from retinue.teams.check.report import Report
from retinue.teams.expressions.inference import Context, infer
from retinue.teams.expressions.shapes import ANYTHING, TEXT, Shape, mapping_of, shape_of_schema
from retinue.teams.expressions.syntax import names_in

# The conversions that pydantic makes of an argument. Text may become a number, but a number never becomes text.
_CONVERTS_TO = {
    "a mapping": ("a mapping",),
    "a list": ("a list",),
    "text": ("text", "a number", "true or false"),
    "a number": ("a number", "true or false"),
    "true or false": ("a number", "true or false"),
}


class ExpressionCheck:
    def __init__(
        self, team: Team, tools: dict[str, ToolSpec], outputs: dict[str, JsonSchema | None], report: Report
    ) -> None:
        self.read: set[str] = set()
        """The names that some expression reads."""
        self._team = team
        self._tools = tools
        self._outputs = outputs
        self._report = report
        self._agents = {agent.name: (index, agent) for index, agent in enumerate(team.agents)}

    def _infer(self, template: Template, context: Context, at: Location) -> Shape:
        with self._report.catching(at):
            shape = infer(template, context)
            self.read.update(names_in(template))
            return shape
        return ANYTHING

    def _output_of(self, name: str) -> Shape:
        schema = self._outputs.get(name, {})
        return TEXT if schema is None else shape_of_schema(schema)

    def _answer_of(self, name: str, context: Context) -> Shape:
        if name in self._agents:
            index, agent = self._agents[name]
            self._check_agent_expressions(agent, self._output_of(name), context, ("agents", index))
        return self._output_of(name)

    def _check_judges(self, step: Judged, output: Shape, context: Context, at: Location) -> None:
        work = mapping_of({"input": context.names["args"], "output": output})
        for _, name in step.judges():
            self._answer_of(name, context.with_names(args=work, previous=work))
        if step.review is not None:
            self._infer(step.review.risk, context.with_names(output=output), (*at, "review", "risk"))

    def _check_agent_expressions(self, agent: Agent, output: Shape, context: Context, at: Location) -> None:
        def one_of(expression: str, inner: Location) -> JsonSchema:
            self._check_list(expression, context, (*at, "output_schema", *inner))
            return {}

        self._infer(agent.instructions, context, (*at, "instructions"))
        if agent.answer_spec() is not None:
            json_schema(agent.answer_spec(), one_of=one_of)
        for index, rule in enumerate(agent.rules):
            self._infer(rule.check, context.with_names(output=output), (*at, "rules", index, "check"))
        for index, grant in enumerate(agent.tools):
            for name, bound in grant.bind.items():
                self._infer(bound, context, (*at, "tools", index, "bind", name))
            call = (
                shape_of_schema(self._tools[grant.tool].parameters) if grant.tool in self._tools else ANYTHING
            )
            self._infer(grant.approval, context.with_names(call=call), (*at, "tools", index, "approval"))
        self._infer(
            agent.breaker.freeze_when, context.with_names(output=output), (*at, "breaker", "freeze_when")
        )
        for index, check in enumerate(agent.checks):
            self._infer(check, context.with_names(output=output), (*at, "checks", index))

    def _check_list(self, template: Template, context: Context, at: Location) -> Shape:
        """Check that a template gives a list, and return the shape of an item."""
        shape = self._infer(template, context, at)
        if shape.kind not in ("a list", "anything"):
            self._report.error(at, f"`{at[-1]}` is given {shape.kind}", "give it a list")
        elif shape.absent:
            self._report.error(at, f"the list may be none, because {shape.absent}", "add `| default([])`")
        return shape.item or ANYTHING

    def _check_arguments(self, step: ToolStep, spec: ToolSpec, context: Context, at: Location) -> None:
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
            # JSON Schema treats a date as text, but pydantic also accepts a number for one.
            if "format" in spec.parameters["properties"][name]:
                continue
            if wanted.kind not in ("anything", *_CONVERTS_TO.get(given.kind, [wanted.kind])):
                problem = f"`{spec.name}` takes {wanted.kind} as `{name}`, and is given {given.kind}"
                self._report.error((*at, "input", name), problem, "convert it, or give another value")

    def _check_team_input(self, team: Team, given: Shape, at: Location) -> None:
        schema = team.input_json_schema
        wanted = shape_of_schema(schema).kind
        missing = [
            name
            for name in schema.get("required", ())
            if given.fields is not None and name not in given.fields
        ]
        if "anything" not in (wanted, given.kind) and wanted != given.kind:
            self._report.error(
                (*at, "input"), f"`{team.name}` takes {wanted}, and is given {given.kind}", "set `input`"
            )
        elif missing:
            problem = f"`{team.name}` needs `{missing[0]}`, which this step's input does not have"
            self._report.error((*at, "input"), problem, f"give it, as in `input: {{{missing[0]}: …}}`")

"""What `check` passes without advice meets no type error, and what it refuses for its types never works.

Each seed draws a schema, and grows expressions over it by applying any operation to those that have passed.
"""

import re
from contextlib import suppress
from functools import partial
from random import Random

import orjson
import pytest
from jinja2 import nodes

from retinue import TeamError, load_team
from retinue.schemas.base import Mistake
from retinue.schemas.errors import Failure
from retinue.teams.check.arguments import faults_of_step
from retinue.teams.check.schemas import optional_fields
from retinue.teams.expressions.evaluator import Evaluator
from retinue.teams.expressions.inference import Context, infer
from retinue.teams.expressions.library import FILTERS, TESTS
from retinue.teams.expressions.shapes import shape_of_schema
from retinue.teams.tools.decorator import load_tools
from retinue.testing import Call

FIELDS = ["p", "q", "r"]
SCALARS = {
    "string": ["", "7", "some words", "x" * 300],
    "integer": [0, 1, -2, 7],
    "number": [0, 2, 0.5],
    "boolean": [True, False],
    "null": [None],
}
CONSTANTS = ["0", "2", "1.5", "'7'", "'x'", "''", "true", "none", "[]", "{}"]
# `X`, `Y` and `Z` stand for expressions, and `F` for a field.
OPERATIONS = [
    *(
        f"X {sign} Y"
        for sign in ["+", "-", "*", "/", "//", "%", "~", "==", "<", "<=", ">", ">=", "in", "not in"]
    ),
    *(f"X | {name}{arguments}" for name in FILTERS for arguments in ["", "(Y)"] if "attr" not in name),
    *(f"X is {name}{arguments}" for name in TESTS for arguments in ["", "(Y)"] if name.isidentifier()),
    *(f"X | {name}(attribute='F')" for name in ["join", "map", "max", "min", "sort", "sum", "unique"]),
    *(
        f"X | {name}({test})"
        for name in ["select", "reject"]
        for test in ["'odd'", "'string'", "'none'", "'<', Y"]
    ),
    *(
        f"X | {name}('F'{test})"
        for name in ["selectattr", "rejectattr"]
        for test in ["", ", 'none'", ", '>', Y"]
    ),
    *[
        "X | map(attribute='F', default=Y)",
        "X | replace(Y, Z)",
        "range(X)",
        "range(X, Y)",
        "-X",
        "+X",
        "not X",
    ],
    *["X.F", "X[0]", "X[Y]", "X[Y:]", "X[::-1]", "[X, Y]", "{'F': X}", "{X: Y}"] * 3,
    *["X and Y", "X or Y", "X if Y else Z", "X if Y", "X | default(Y)", "X.F | default(Y)"] * 3,
]
GUARDS = ["X", "not X", "X.F", "X.F is defined", "X is none", "X != none", "X == 2", "X == 'x'"]
GUARDS += [f"X is {name}" for name in ["string", "number", "list", "mapping", "boolean"]]
LOOPS = ["{% for v in X %}{{ BODY }}{% endfor %}", "{% for v in X if v %}{{ BODY }}{% endfor %}"]
PARAMETERS = [
    "str",
    "int",
    "float",
    "bool",
    "str | None",
    "int | str",
    "list[str]",
    "list[float]",
    "dict[str, int]",
]
PARAMETERS += ["Row", "list[Row]", "Row | list[int] | None"]
TOOLS = "from pydantic import BaseModel\nclass Row(BaseModel):\n    p: int\n    q: str = ''\n" + "".join(
    f"@tool(effect='read')\ndef take{number}(value: {hint}): ...\n" for number, hint in enumerate(PARAMETERS)
)
# Any other error counts as one of type.
VALUE_ERROR = re.compile(
    r"by zero|float modulo|be zero|invalid literal|could not convert|empty separator|the pattern|is empty"
    r"|is (a list|text), with no item -?\d+$|no field `(?![pqr]`)|an item is a mapping with no field `(?![pqr]`)"
)


def draw_schema(random, levels):
    match random.choice(
        ["scalar"] * 2 + ["choice"] + ["list", "list", "mapping", "open", "either"] * bool(levels)
    ):
        case "list":
            return {"type": "array", "items": draw_schema(random, levels - 1)}
        case "mapping":
            return mapping(random, random.sample(FIELDS, 2), levels - 1)
        case "open":
            return {"type": "object", "additionalProperties": draw_schema(random, levels - 1)}
        case "either":
            return {
                "anyOf": [
                    draw_schema(random, levels - 1),
                    random.choice([{"type": "null"}, draw_schema(random, 1)]),
                ]
            }
        case "choice":
            return {"enum": random.sample(["x", "7", 2, 0.5, None], 2)}
    return {"type": random.choice(["string", "integer", "number", "boolean"])}


def mapping(random, names, levels):
    return {
        "type": "object",
        "properties": {name: draw_schema(random, levels) for name in names},
        "required": [name for name in names if random.random() < 0.8],
        "additionalProperties": False,
    }


def draw_data(random, schema):
    match schema:
        case {"anyOf": options}:
            return draw_data(random, random.choice(options))
        case {"enum": values}:
            return random.choice(values)
        case {"items": item}:
            return [draw_data(random, item) for _ in range(random.choice([0, 1, 2, 3, 3]))]
        case {"properties": fields, "required": required}:
            names = [name for name in fields if name in required or random.random() < 0.5]
            return {name: draw_data(random, fields[name]) for name in names}
        case {"additionalProperties": value}:
            return {name: draw_data(random, value) for name in [*FIELDS, "x"]}
    return random.choice(SCALARS[schema["type"]])


class Expressions:
    def __init__(self, seed):
        self.random = Random(seed)
        self.schema = mapping(self.random, [f"f{number}" for number in range(12)], 2)
        self.paths = [f"input.{name}" for name in self.schema["properties"]]
        self.passed = []

    def filled(self, form, subject):
        """The form with its blanks filled in, and the expressions that were put there."""
        given = {"X": subject, "Y": self.operand(), "Z": self.operand(), "F": self.random.choice(FIELDS)}
        used = [given[blank] for blank in "XYZ" if blank in form]
        return re.sub(r"\b[XYZF]\b", lambda blank: given[blank[0]], form), used

    def operand(self):
        return self.random.choice(self.random.choice([CONSTANTS, self.paths, self.passed or self.paths]))

    def draw(self):
        """A template, and its operands if its last operation is sure to be carried out."""
        random, operation = self.random, self.random.choice(OPERATIONS)
        if (chance := random.random()) < 0.1:
            body, _ = self.filled(operation, "v")
            return self.filled(random.choice(LOOPS), self.operand())[0].replace("BODY", body), None
        if chance < 0.3:
            path = random.choice(self.paths)
            guard, body = (self.filled(form, path)[0] for form in (random.choice(GUARDS), operation))
            form = random.choice(["(%s) and (%s)", "(%s) or (%s)", "not (%s) or (%s)"])
            return "{{ (%s) }}" % (form % (guard, body)), None
        source, operands = self.filled(
            operation, random.choice(random.choice([self.paths, self.passed or self.paths]))
        )
        return f"{{{{ ({source}) }}}}", operands

    def check(self, template):
        """The shape and the type errors of a template. Raises any other `Mistake`."""
        context = Context({"input": shape_of_schema(self.schema)})
        shape = infer(template, context)
        # The parts of a pair have no declared type, and nor has a computed attribute.
        is_typed = not re.search(r"\| items|\| (max|min|sum|select|reject)\((?!'|attr)", template)
        if not context.faults and is_typed and template.startswith("{{") and len(template) < 150:
            self.passed.append(template[3:-3])
        return shape, context.faults


class StrictEvaluator(Evaluator):
    def _apply(self, node):
        result = super()._apply(node)
        if (
            isinstance(node, nodes.Filter)
            and node.name in ("first", "last", "max", "min")
            and not self._value(node.node)
        ):
            raise ValueError("the list is empty")
        return result


@pytest.mark.parametrize("seed", range(2))
def test_each_verdict_on_an_expression_and_an_argument_holds_on_data(tmp_path, seed):
    (tmp_path / "tools.py").write_text(f"from retinue import tool\n{TOOLS}")
    tools, expressions = load_tools(tmp_path / "tools.py"), Expressions(seed)
    optional, verdicts = optional_fields([expressions.schema]), set()
    inputs = [draw_data(expressions.random, expressions.schema) for _ in range(12)]

    def results(template):
        for data in inputs:
            try:
                yield StrictEvaluator({"input": data}, optional).evaluate(template)
            except Failure as failure:
                yield failure

    def takes(tool, value):
        with suppress(ValueError):
            return bool(tool.normalize_arguments(tool.spec.arguments_from({"value": value})))

    for _ in range(1000):
        template, operands = expressions.draw()
        try:
            _, faults = expressions.check(template)
        except Mistake:
            continue
        if not faults:
            verdicts.add("passed")
            failures = [result.message for result in results(template) if isinstance(result, Failure)]
            is_computed = re.search(r"\| (max|min|sum|select|reject)\((?!'|attr)|\| items", template)
            assert is_computed or [message for message in failures if not VALUE_ERROR.search(message)] == []
        elif operands and any(fault.is_certain for fault in faults):
            verdicts.add("refused")
            for result, subject in zip(results(template), results(f"{{{{ {operands[0]} }}}}"), strict=True):
                assert isinstance(result, Failure) or subject == [], template

    for source in expressions.passed:
        template, tool = f"{{{{ {source} }}}}", expressions.random.choice(tools)
        faults = list(
            faults_of_step(
                tool, infer({"value": template}, Context({"input": shape_of_schema(expressions.schema)}))
            )
        )
        values = [result for result in results(template) if not isinstance(result, Failure)]
        if not faults:
            assert [value for value in values if not takes(tool, value)] == [], (source, tool.spec.parameters)
        elif faults[0].is_certain:
            verdicts.add("argument refused")
            taken = [value for value in values if takes(tool, value) and b"[]" not in orjson.dumps(value)]
            assert taken == [], (source, faults)
    assert verdicts == {"passed", "refused", "argument refused"}


def call_once(tool, request):
    return "Done." if request.body["messages"][-1]["role"] == "tool" else Call(tool)


async def test_a_team_that_passes_meets_no_type_error(rig, model, seed=0):
    """Each line of the team has one generated step or grant. The lines that `check` names are taken out."""
    expressions, random = Expressions(seed), Random(seed)
    for _ in range(600):
        with suppress(Mistake):
            expressions.check(expressions.draw()[0])
    sources = [source for source in expressions.passed if not re.search("first|last|max|min", source)]
    sources = [*expressions.paths * 8, *sources]
    schema = {"json_schema": expressions.schema}
    for number, kind in enumerate(["string", "float", "list[int]"]):
        rig.write_other(f"sub{number}", f"input_schema: {{value: '{kind}'}}\nflow: [{{tool: echo}}]")

    def template():
        return f"{{{{ {random.choice(sources).replace('input.', random.choice(['input.', 'a.']))} }}}}"

    def step():
        tool, given = f"take{random.randrange(len(PARAMETERS))}", {"value": template()}
        return random.choice(
            [
                {"tool": tool, "input": given},
                {"tool": tool, "input": template()},
                {"tool": tool, "input": given, "when": given["value"]},
                {"team": f"sub{random.randrange(3)}", "input": given},
                {"for_each": template(), "do": {"tool": tool, "input": {"value": "{{ item }}"}}},
            ]
        )

    def line(data):
        return orjson.dumps(data).decode() + ","

    binds = [{"tool": f"take{number}", "bind": {"value": template()}} for number in range(len(PARAMETERS))]
    binds += [{"tool": f"take{number % 6}", "bind": {"value": template()}} for number in range(12)]
    lines = [
        f"input_schema: {line(schema)[:-1]}",
        f"agents: [{line({'name': 'a', 'llm': {'max_tokens': 4000}, 'output_schema': schema})}",
        *(f" {line({'name': f'b{number}', 'tools': [grant]})}" for number, grant in enumerate(binds)),
        " ]",
        "silence: [unused, no_validator]",
        "flow: [{agent: a}, {tolerate: 999, input: 1, parallel: [",
        *(f" {line({'agent': f'b{number}'})}" for number in range(len(binds))),
        *(f" {line(step())}" for _ in range(60)),
        " ]}]",
    ]
    while True:
        try:
            problems = load_team(rig.write("\n".join(lines), TOOLS)).warnings
        except TeamError as error:
            problems = error.problems
        if not problems:
            break
        lines = [
            text
            for number, text in enumerate(lines, 1)
            if number not in {problem.line for problem in problems}
        ]

    model.always("a", lambda _: orjson.dumps(draw_data(random, expressions.schema)).decode())
    for number, grant in enumerate(binds):
        model.always(f"b{number}", partial(call_once, grant["tool"]))
    await rig.serve("\n".join(lines), TOOLS)
    for _ in range(2):
        assert (await (await rig.start(draw_data(random, expressions.schema))).result()).error is None
    errors = await rig.column(
        "events", "JSONExtractString(facts, 'error')", "kind IN ('step_ended', 'tool_call')"
    )
    assert [error for error in errors if error and not VALUE_ERROR.search(error)] == []
    callers = await rig.column("tool_calls", "agent")
    assert "" in callers and any(callers)

"""`check` refuses a type error that is certain, advises on one that is possible, and lets the rest be."""

import pytest
from rig import write_team

from retinue import TeamError, load_team

TOOLS = """
import datetime, enum
from typing import Annotated, Literal
from pydantic import BaseModel, BeforeValidator, Field
from retinue import Image

class Line(BaseModel):
    sku: str
    count: int = 1

class Level(enum.Enum):
    low = "low"

    @classmethod
    def _missing_(cls, value):
        return cls.low

@tool(effect="read")
def take(
    order: str = "",
    count: int = 0,
    note: str | None = None,
    lines: list[Line] = [],
    mode: Literal["fast", "slow"] = "fast",
    day: datetime.date | None = None,
    picture: Image | None = None,
    code: Annotated[str, BeforeValidator(str)] = "",
    zip: Annotated[str, Field(coerce_numbers_to_str=True)] = "",
    level: Level = Level.low,
): ...

@tool(effect="read")
def double(n: int) -> int: ...

@tool(effect="read")
def look() -> dict[str, Line | None]: ...

@tool(effect="read")
def either() -> int | str: ...
"""
ANSWER = "{n: int, x: float, s: string, ok: bool, 'note?': string, ns: 'list[int]', rows: [{k: int, 'v?': string}]}"
SUB_TEAM = "input_schema: {n: int, tags: 'list[string]'}\nflow: [{tool: echo, input: 1}]"


def verdict(folder, step, agent=""):
    """What `check` says of a step on line 6, or of its agent on line 2."""
    (folder / "sub").mkdir()
    write_team(folder / "sub", SUB_TEAM, name="sub")
    body = f"""
        agents:
        - {{name: b, {agent}}}
        - {{name: a, output_schema: {ANSWER}}}
        flow:
        - parallel: [{{agent: a}}, {{tool: look}}, {{tool: either}}]
        - {step}
        silence: [unused, no_validator]
    """
    try:
        problems = load_team(write_team(folder, body, TOOLS)).warnings
    except TeamError as error:
        problems = error.problems
    return "\n".join(map(str, problems)).replace(f"{folder}/team.yaml:", "")


def echoing(expression):
    return '{tool: echo, input: {value: "%s"}}' % (
        expression if "{%" in expression else f"{{{{ {expression} }}}}"
    )


def test_the_sum_of_a_number_and_text_is_refused_with_its_line_and_a_remedy(tmp_path):
    assert verdict(tmp_path, echoing("a.n + 'x'")) == (
        "6: in `a.n + 'x'`, `+` cannot take a whole number and the text `x`; "
        "give it a number in place of the text `x`, or join texts with `~`"
    )


def test_a_number_bound_to_text_is_refused_with_its_line_and_a_remedy(tmp_path):
    assert verdict(tmp_path, "{agent: b}", "tools: [{tool: take, bind: {order: '5'}}]") == (
        "2: `take` takes text as `order`, and is given `5`; `bind` takes an expression, so write text as \"'5'\""
    )


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("a.s * 2", "`*` cannot take text"),
        ("a.ok + 1", "`+` cannot take true or false"),
        ("-a.s", "give it a number in place of text"),
        ("a.ns < 3", "`<` cannot take a list"),
        ("a.n in a.s", "`in` cannot take a whole number and text"),
        ("a.n | upper", "give it text in place of a whole number"),
        ("a.n | length", "give it text or a list or a mapping"),
        ("a.ns | join(1)", "`join` cannot take a list and `1`"),
        ("a.rows | sum", "`sum` cannot take a mapping"),
        ("a.ns | select('matching', 'x')", "`matching` cannot take a whole number"),
        ("a.ns | select('od')", "did you mean `odd`?"),
        ("a.s is even", "`even` cannot take text"),
        ("range(a.n / 2)", "`range` cannot take a decimal number"),
        ("a.ns[a.s]", "give it a whole number in place of text"),
        ("a.n[1:]", "a slice cannot take"),
        ("{a.n: 1}", "a mapping's key cannot take"),
        ("(a.n if a.ok else a.s).size", "is a whole number or text, with no field `size`"),
        ("{% for c in a.s %}{% endfor %}", "`for` cannot take text"),
        ("{% for n in a.ns %}{{ n + 'x' }}{% endfor %}", "`+` cannot take"),
    ],
)
def test_an_expression_that_cannot_work_is_refused(tmp_path, expression, expected):
    said = verdict(tmp_path, echoing(expression))
    assert said.startswith("6: in `") and expected in said


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("{tool: echo, when: a.s - 1}", "`-` cannot take text"),
        ("{switch: [{when: a.s - 1, then: {tool: echo}}]}", "`-` cannot take text"),
        ("{repeat: {tool: echo, input: 1}, until: a.s - 1, max: 2}", "`-` cannot take text"),
        (
            "{for_each: a.n if a.ok else a.s, do: {tool: echo}}",
            "`for_each` cannot take a whole number or text",
        ),
        (
            "{tool: take, input: {count: many}}",
            "takes a whole number as `count`, and is given the text `many`",
        ),
        ("{tool: take, input: {mode: quick}}", "takes one of `fast`, `slow` as `mode`"),
        ("{tool: take, input: {lines: [{sku: 5}]}}", "takes text as `lines[…].sku`"),
        ("{tool: take, input: {lines: '{{ a.rows }}'}}", "needs `lines[…].sku`, which is missing"),
        ("{tool: take, input: {picture: '{{ a.s }}'}}", "as `picture`, and is given text"),
        ("{tool: double, input: '{{ a.ns }}'}", "takes a whole number as `n`, and is given a list"),
        ("{team: sub, input: {n: '5', tags: []}}", "`sub` takes a whole number as `n`"),
        ("{team: sub, input: {n: 5, tags: '{{ a.ns }}'}}", "`sub` takes text as `tags[…]`"),
    ],
)
def test_a_step_that_cannot_work_is_refused(tmp_path, step, expected):
    said = verdict(tmp_path, step)
    assert said.startswith("6: ") and "warning" not in said and expected in said


@pytest.mark.parametrize(
    ("step", "agent", "expected"),
    [
        (echoing("either + 1"), "", "`+` may be given text and `1`"),
        (echoing("either.size"), "", "`either` is a whole number or text, with no field `size`"),
        (echoing("look.pen and look.pen.count | upper"), "", "`upper` cannot take a whole number"),
        (echoing("range(a.x)"), "", "may be given a decimal number"),
        (echoing("a.rows | sort"), "", "items that cannot be ordered: a mapping"),
        (echoing("a.rows | map(attribute='v')"), "", "may have no field `v`"),
        (echoing("look.pen.sku"), "", "`look.pen` may be none"),
        ("{tool: take, input: {order: '{{ a.note }}'}}", "", "may be given none"),
        ("{tool: take, input: {count: '{{ a.s }}'}}", "", "convert it with `| int`"),
        ("{team: sub, input: {n: '{{ a.x }}', tags: []}}", "", "may be given a decimal number"),
        ("{agent: b}", "tools: [{tool: take, approval: call.order - 1}]", "`-` cannot take text"),
        ("{agent: b}", "tools: [{tool: take, bind: {code: 5}}]", "takes text as `code`"),
        ("{agent: b}", "tools: [{tool: take, bind: {zip: 5}}]", "takes text as `zip`"),
        ("{agent: b}", "tools: [{tool: take, bind: {level: 5}}]", "as `level`"),
    ],
)
def test_what_may_work_loads_with_advice(tmp_path, step, agent, expected):
    said = verdict(tmp_path, step, agent)
    assert ": warning: " in said and expected in said and said.endswith("`silence: [wrong_type]`")


@pytest.mark.parametrize(
    "step",
    [
        echoing("either + 1 if either is number else either | upper"),
        echoing("a.n + 'x' if a.n is string else a.n"),
        echoing("(either.size + 1) | default(0)"),
        echoing("((look.pen and look.pen.count) or 0) + 1"),
        echoing("a.rows | selectattr('v') | map(attribute='v') | join | upper"),
        echoing("(a.rows | first).k + (a.ns | max)"),
        echoing("input.anything + 1"),
        echoing("range(input.n - 1)"),
        "{tool: take, input: {order: \"{{ a.note | default('') }}\", note: '{{ a.note }}'}}",
        "{tool: take, input: {count: '5', day: 86400, lines: [{sku: pen}], mode: '{{ a.s }}'}}",
        "{tool: double, when: either is number, input: '{{ either }}'}",
        "{team: sub, input: {n: '{{ a.x | int }}', tags: []}}",
    ],
)
def test_what_works_gets_no_word(tmp_path, step):
    assert verdict(tmp_path, step) == ""


def test_a_field_has_the_types_that_all_actions_give_it(tmp_path):
    actions = "{say: {output_schema: {result: string}}, count: {output_schema: {result: int}}}"
    body = f"""
        agents: [{{name: a, states: {{idle: {{actions: {actions}}}}}}}]
        flow: [{{agent: a, action: say}}, {{tool: echo, input: "{{{{ a.result | default('') | upper }}}}"}}]
    """
    [warning] = load_team(write_team(tmp_path, body)).warnings
    assert "`upper` may be given a whole number" in warning.problem


def test_in_a_repeat_a_last_step_that_is_skipped_passes_on_what_came_before_it(tmp_path):
    first = "{tool: echo, id: first, when: a.ok, input: {value: '{{ previous + [2] }}'}}"
    steps = f"[{first}, {{tool: echo, id: middle, input: {{value: [1]}}}}, {{agent: b, when: a.ok}}]"
    assert verdict(tmp_path, f"{{repeat: {steps}, input: 1, until: a.ok, max: 2}}").startswith("6: warning")

"""Forms that are made of schemas, and the wording of pages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retinue.console import prose
from retinue.console.views import forms
from retinue.console.views.fields import Field
from retinue.console.views.hold_view import Correction, Summary
from retinue.display import ACTIVE
from retinue.schemas.errors import RetinueError
from retinue.schemas.hold import Hold
from retinue.schemas.team_file.fields import json_schema

SCHEMAS = [
    {},
    *map(json_schema, ["string", "int", "float", "bool", "list[string]", "list[float]", ["low", "high", 1]]),
    json_schema({"a": "string", "b?": "int", "c.d?": [{"e": "bool"}]}),
    {"type": "array", "items": {"enum": ["a", "b"]}},
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8)
    | st.sampled_from(["a", "b", "low", "", " ", "a\r\nb", "\u202e", "1"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b", "c.d", "e"]), inner)
    ),
    max_leaves=5,
)


def read(schema, **typed):
    return forms.read_valid(Field.of("x", "It", schema), typed, schema)


@given(st.sampled_from(SCHEMAS), VALUES)
def test_an_argument_comes_back_from_its_field_unchanged(schema, value):
    correctable = {"type": "object", "properties": {"it": schema}}
    correction = Correction(Hold.model_construct(arguments={"it": value}, correctable=correctable))
    sent = {name: ACTIVE.sub("\ufffd", text) for name, text in correction.unchanged.items()}
    assert correction.read(sent) is None
    if value is not None:
        assert correction.fields["it"].read(sent) == value


@pytest.mark.parametrize(
    ("schema", "typed", "value"),
    [
        ({}, {}, None),
        ({"type": "null"}, {}, None),
        ({}, {"x": "12"}, "12"),
        ({}, {"x": "12", "x~json": "on"}, 12),
        (json_schema("string"), {"x": '"quoted"'}, '"quoted"'),
        (json_schema("float"), {"x": ".5"}, 0.5),
        (json_schema("int"), {"x": "1e3"}, 1000),
        (json_schema("list[int]"), {"x": "1\n\n2\n"}, [1, 2]),
        (json_schema({"a?": "int", "b": "list[string]"}), {}, {"b": []}),
        (json_schema([{"n": "int"}]), {"x.10.n": "2", "x.2.n": "1", "x.3.n": ""}, [{"n": 1}, {"n": 2}]),
    ],
)
def test_what_is_typed_is_read_as_its_schema_says(schema, typed, value):
    assert repr(read(schema, **typed)) == repr(value)


@pytest.mark.parametrize(
    ("schema", "text", "said"),
    [
        (json_schema("int"), "1.5", "“It” has to be a whole number"),
        (json_schema("float"), "19,99", "“It” has to be a number, such as 12 or 12.5"),
        (json_schema("float"), "nan", "“It” has to be a number"),
        (json_schema("int"), "25000000000000000001", "cannot be kept exactly"),
        (json_schema("string"), " ", "fill in “It”"),
        ({"type": "string", "format": "date"}, "next Tuesday", "“It” has to be a date, such as"),
        ({"type": "object", "required": ["id"]}, "{}", "“It” lacks “id”"),
        ({"type": "object"}, "{id: 1}", "“It” has to be JSON, and it stops being so at line 1, column 2"),
    ],
)
def test_a_refusal_names_the_field_in_plain_words(schema, text, said):
    with pytest.raises(RetinueError, match=said):
        read(schema, x=text)


def test_prose_keeps_markup_as_text_and_drops_advice_for_a_terminal():
    said = "`<b>` has spent $4e-06 <i>; `retinue holds` lists the open ones"
    assert prose.html(said) == "<code>&lt;b&gt;</code> has spent $0.000004 &lt;i&gt;"


def test_an_argument_is_shown_character_for_character():
    summary = Summary.of('May it?\n\nArguments of run:\n  line = "echo `id`; `retinue down`"\n\nStep: run')
    assert summary.call == 'run(line="echo `id`; `retinue down`")'
    assert [it.data for it in summary.shown("approval")["Arguments of run"]] == [
        'line = "echo `id`; `retinue down`"'
    ]


def test_a_text_that_is_cleared_becomes_empty_at_any_depth_and_not_its_default():
    text = {"type": "string", "default": "ground"}
    to = {"type": "object", "properties": {"street": text, "flat": text}}
    arguments = {"memo": "x", "to": {"street": "s", "flat": "4b"}}
    correctable = {"type": "object", "properties": {"memo": text, "to": to}}
    correction = Correction(Hold.model_construct(arguments=arguments, correctable=correctable))
    assert correction.read({"call.to.street": "s"}) == {"memo": "", "to": {"street": "s", "flat": ""}}


def test_an_approval_names_every_call_that_it_lets_run_and_the_input_where_their_arguments_are_unknown():
    planned = 'If approved:\n  the flow may call log(note="ok")\n  the flow may call refund'
    why = "Why:\n  draw.image: image/png\n  draw.stored: 5e"
    summary = Summary.of(f'Refund this?\n\n{planned}\n\n{why}\n\nStep: ask\nInput: {{"order":"A-2"}}')
    assert (summary.call, summary.images) == ('log(note="ok"), refund for {"order":"A-2"}', ["5e"])


def test_a_question_keeps_its_words_even_if_they_name_a_command():
    assert prose.plain("Wait; or run `retinue undo A-1` twice?") == "Wait; or run retinue undo A-1 twice?"

from contextlib import suppress

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retinue.schemas.team_file.fields import json_schema
from retinue.schemas.values.value import as_text
from retinue.workflows.policy.output_parsing import Refusal, parse_output

SCHEMA = json_schema({"v": "string"})


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ('Here you go:\n```json\n{"v": "use ```x```"}\n```\nAnything else?', "use ```x```"),
        ('The form is {like this}. {"v": "real"} See [1].', "real"),
        ('<think>{"v": "decoy"}</think>{"v": "real"}', "real"),
        ('maybe {"v": "decoy"}</think>\n{"v": "real"}', "real"),
        ('{"v": "real"}<think>{"v": "decoy"}', "real"),
        ('{"v": "a </think> in a value"}', "a </think> in a value"),
    ],
)
def test_the_answer_is_found_without_another_call(reply, value):
    assert parse_output(reply, SCHEMA) == {"v": value}


@pytest.mark.parametrize(
    "reply",
    ['<think>{"v": "decoy"}', '<think>{"v": "decoy"}</think>', '{"v": "decoy"}</think>no', "", "[" * 99_999],
)
def test_a_thought_is_never_the_answer(reply):
    with pytest.raises(Refusal):
        parse_output(reply, SCHEMA)


@given(st.text())
def test_any_value_comes_back_unchanged(text):
    assert parse_output(as_text({"v": text}), SCHEMA) == {"v": text}


def test_a_text_that_mentions_a_tag_stays_whole():
    text = "Tell it to reason in <thinking> tags, ending with </thinking>, then answer."
    assert parse_output(text, None) == parse_output(f"<think>hm</think>{text[:7]}", None) + text[7:]


PIECES = st.sampled_from(
    ["<think>", "</think>", "```", "```json\n", "{", "}", "[", '"v"', ":", '"', "\\", "1e999"]
)


@given(
    st.lists(PIECES | st.text(max_size=3)).map("".join), st.sampled_from([None, SCHEMA, {"type": "array"}])
)
def test_any_reply_is_an_answer_in_json_or_a_refusal(reply, schema):
    with suppress(Refusal):
        assert orjson.loads(orjson.dumps(answer := parse_output(reply, schema))) == answer


@given(
    st.text("ab .\n`"),
    st.text("ab .\n`"),
    st.text('ab`{}[]"\\\n'),
    st.sampled_from(["{}", "```json\n{}\n```"]),
)
def test_the_answer_survives_any_prose_and_a_decoy_in_a_thought(before, after, value, wrapping):
    reply = '<think>{"v": "decoy"}</think>' + before + wrapping.format(as_text({"v": value})) + after
    assert parse_output(reply, SCHEMA) == {"v": value}

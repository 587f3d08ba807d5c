import pytest
from hypothesis import given
from hypothesis import strategies as st

from retinue.schemas.base import Mistake
from retinue.schemas.errors import Failure
from retinue.schemas.values.value import encode
from retinue.teams.expressions.evaluator import Evaluator
from retinue.teams.expressions.library import FILTERS

NAMES = {"order": {"items": [{"n": 2}, {"n": 1}], "keys": "k"}, "words": ["b", "a", "b"], "nothing": None}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ order.items | sum(attribute='n') }}", 3),
        ("{{ order.keys }}", "k"),
        ("{{ words | unique }}", ["b", "a"]),
        ("got {{ order.items | map(attribute='n') }}", "got [2,1]"),
        ("{{ order.items | selectattr('n', '>', 1) | length }}", 1),
        ("{{ order.missing | default('x') }}", "x"),
        ("{{ nothing and nothing.field }}", None),
        ("{% for w in words %}{{ loop.index }}{{ w }}{% endfor %}", "1b2a3b"),
        ({"list": ["{{ words[0] }}", 1]}, {"list": ["b", 1]}),
    ],
)
def test_results_are_plain_json(template, expected):
    assert Evaluator(NAMES).evaluate(template) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ undefined_name }}",
        "{{ order.missing }}",
        "{{ words.__class__ }}",
        "{{ words.pop() }}",
        "{{ 'x' * 999999999 }}",
        "{{ 9 ** 9 ** 9 }}",
        "{{ range(999999999) }}",
        "{{ '%999999999s' % 'x' }}",
        "{% include 'secrets' %}",
    ],
)
def test_what_is_unknown_unsafe_or_huge_is_an_error(template):
    with pytest.raises((Failure, Mistake)):
        Evaluator(NAMES).evaluate(template)


def test_a_pattern_that_would_backtrack_for_ever_ends():
    assert Evaluator({"text": "a" * 5000 + "!"}).evaluate("{{ text is matching('^(a+)+$') }}") is False


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**63 - 1) | st.floats(-1e308, 1e308) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner, max_size=2),
    max_leaves=5,
)


@given(JSON, JSON)
def test_a_filter_gives_json_or_an_expression_error(subject, argument):
    for call in (f"{name}{arguments}" for name in FILTERS for arguments in ("", "(y)")):
        try:
            assert encode(Evaluator({"x": subject, "y": argument}).evaluate(f"{{{{ x | {call} }}}}"))
        except Failure as failure:
            assert failure.code == "expression_error"

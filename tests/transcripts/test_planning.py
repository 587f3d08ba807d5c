"""The pure parts of compaction."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_ai.exceptions import ModelHTTPError

from retinue.activities.models.faults import fault_of
from retinue.schemas.payloads.transcript import Message, RequestedCall, View
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.definition import Model
from retinue.schemas.team_file.llm import Price
from retinue.teams.expressions.syntax import quotes_whole
from retinue.transcripts.planning import plan
from retinue.transcripts.views import material, shown

SIZES = st.sampled_from([0, 10, 400, 3000, 40_000])
TURNS = st.lists(
    st.tuples(SIZES, st.lists(st.tuples(SIZES, st.lists(SIZES, min_size=1, max_size=3)), max_size=4))
)


def transcript_of(turns):
    """Its messages, and where the last turn starts. That one has no answer yet."""
    messages, start = [], 0
    for said, rounds in turns:
        messages += [Message(role="assistant", text="Done.")] if messages else []
        start = len(messages)
        messages.append(Message(role="user", text="é" * said))
        for thought, results in rounds:
            calls = [RequestedCall(id=str(n), name="read", arguments="{}") for n in range(len(results))]
            messages.append(
                Message(role="assistant", text="t" * thought, calls=calls, original={"parts": []})
            )
            messages += [
                Message(role="tool", text="字" * size, call_id=str(n), result_id="12345678")
                for n, size in enumerate(results)
            ]
    return messages, start


@given(TURNS.filter(bool), st.sampled_from([2000, 20_000, 200_000]))
@pytest.mark.slow
def test_planning_ends_and_keeps_the_input_the_pairs_and_its_own_figures(turns, room):
    (messages, start), view = transcript_of(turns), View()
    for _ in range(len(messages) + 2):
        loaded = messages[view.people_from :]
        made = plan(loaded, view, turn_start=start, room_bytes=room, material_bytes=room)
        now = shown(messages[made.view.people_from :], made.view, "")
        assert all(getattr(made.view, name) >= getattr(view, name) for name in ("people_from", "summarised"))
        assert len(material(loaded, view, "", made).encode()) <= made.material_bytes
        assert sum(len(it.text().encode()) for it in now) <= made.size_bytes
        assert start in [it.position for it in now]
        assert made.view.summarised <= start or any(it.role == "assistant" for it in messages[start:])
        assert sum(len(it.message.calls) for it in now) == sum(it.message.role == "tool" for it in now)
        assert not any(it.message.original for it in now)
        if made.view == view:
            break
        view = made.view
    else:
        pytest.fail("each plan led to another")
    people = sum(it.size_bytes for it in messages[:start] if it.role == "user")
    assert view.people_from == 0 or people > room // 2


def test_results_are_shortened_before_anything_is_summarised_and_the_newest_last():
    messages, _ = transcript_of([(10, [(10, [1000])] * 10)])
    made = plan(messages, View(), turn_start=0, room_bytes=28_000, material_bytes=28_000)
    limits = [it.limit_bytes for it in shown(messages, made.view, "") if it.message.role == "tool"]
    assert (limits, made.material_bytes, made.results_shortened) == ([300] * 7 + [None] * 3, 0, 7)


@pytest.mark.parametrize(
    ("said", "what", "limit"),
    [
        (
            "This model's maximum context length is 16384 tokens. However, you requested 22731",
            "length",
            16384,
        ),
        ("prompt is too long: 210000 tokens > 200000 maximum", "length", 200000),
        ("input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000", "length", 200000),
        ("Input tokens exceed the configured limit of 272,000 tokens.", "length", 272000),
        ("request (9000 tokens) exceeds the available context size (8192 tokens)", "length", 8192),
        (
            "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
            "length",
            1048576,
        ),
        (
            "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
            "length",
            32768,
        ),
        ("Range of input length should be [1, 30720]", "length", 30720),
        (
            "This model's maximum prompt length is 131072 but the request contains 200000 tokens.",
            "length",
            131072,
        ),
        ("Invalid request: Your request exceeded model token limit: 262144", "length", 262144),
        ("The input (9000 tokens) is longer than the model's context length (8192 tokens).", "length", 8192),
        ("invalid params, context window exceeds limit (2013)", "length", None),
        ("Your input exceeds the context window of this model.", "length", None),
        ("max_tokens: 8192 > 4096, which is the maximum allowed number of output tokens", "tokens", None),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 4096]", "tokens", None),
        ("`inputs` tokens + `max_new_tokens` must be <= 4096", "tokens", None),
        ("The tool name is too long.", "content", None),
    ],
)
def test_a_refusal_for_length_is_recognised_with_its_limit(said, what, limit):
    fault = fault_of(ModelHTTPError(400, "m", {"message": said}))
    assert (fault.refused, fault.context_tokens, fault.may_have_acted) == (what, limit, False)


def test_a_limit_on_tokens_per_minute_is_no_window():
    fault = fault_of(ModelHTTPError(429, "m", {"message": "You exceeded your token limit: 6000 per minute"}))
    assert (fault.refused, fault.rate_limited) == (None, True)


@pytest.mark.parametrize(
    ("budget", "window", "cap"),
    [({}, 128_000, 8192), ({}, 8192, 2048), ({"tokens": 5000}, 128_000, 2048), ({"usd": 0.5}, 128_000, 3125)],
)
def test_the_default_cap_on_a_reply_suits_the_budget_and_the_window(budget, window, cap):
    model = Model(
        provider_name="p", provider=None, name="m", max_tokens=None, prices={0: Price(input=1, output=10)}
    )
    assert model.reply_cap(Budget(**budget), window) == cap


@pytest.mark.parametrize(
    ("template", "is_whole"),
    [
        ("{{ input }}", True),
        ({"said": "They wrote: {{ input }}", "hits": "{{ hits }}"}, True),
        ("{{ input.text }}", False),
        ("{{ input | truncate(20) }}", False),
        ("{% if safe %}{{ input }}{% endif %}", False),
        ("{{ input if safe else '' }}", False),
        (None, False),
    ],
)
def test_only_a_template_that_always_gives_the_whole_message_counts(template, is_whole):
    assert quotes_whole(template, "input") == is_whole

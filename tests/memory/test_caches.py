import pytest

from retinue import tool
from retinue.memory.marks import marks_of
from retinue.schemas.base import Mistake
from retinue.testing import Call

TOOLS = """
@tool(effect="read")
def cpu() -> int:
    return did("cpu")

@tool(effect="read")
def steady() -> int:
    return 7

@tool(effect="read", cache="1h")
def rate(currency: str) -> int:
    return did("rate")

@tool
def change() -> None:
    pass
"""


async def answers(rig, *inputs, **options):
    return [(await (await rig.start(it, **options)).result()).data for it in inputs]


def counting(model, agent="a"):
    model.always(agent, lambda _: f"answer {len(model.requests)}")


@pytest.mark.services
async def test_an_exact_hit_costs_nothing_and_stays_with_its_tenant_and_definition(rig, model):
    counting(model)
    await rig.serve("""
        agents: [{name: a, cache: {}, instructions: 'Be {{ input.tone }}.'}]
        flow: [{agent: a, input: '{{ input.q }}'}]
    """)
    asked = {"q": "Hello?", "tone": "brief"}
    inputs = [asked, asked, asked | {"q": "hello?"}, asked | {"tone": "kind"}]
    assert await answers(rig, *inputs) == ["answer 1", "answer 1", "answer 2", "answer 3"]
    assert await answers(rig, asked, tenant="other") == ["answer 4"]
    first, second, *_ = await rig.column("tasks", "input_tokens + output_tokens")
    hits = await rig.rows("cache_hits", "cache, match, saved_tokens, source_trace_id")
    assert (second, hits) == (
        0,
        [{"cache": "model", "match": "exact", "saved_tokens": first, "source_trace_id": rig.tasks[0].id}],
    )


@pytest.mark.services
async def test_a_match_by_meaning_needs_the_same_numbers_and_names(rig, model):
    counting(model)
    await rig.serve("agents: [{name: a, cache: {match: meaning}}]\nflow: [{agent: a}]")
    inputs = [
        "Where is my order 1042?",
        "where's my order 1042",
        "Where is my order 1043?",
        "Do you sell hats?",
    ]
    assert await answers(rig, *inputs) == ["answer 1", "answer 1", "answer 2", "answer 3"]
    assert await rig.column("cache_hits", "match") == ["meaning"]
    moves = ["move 50 from savings to checking", "move 50 from checking to savings"]
    assert await answers(rig, *moves) == ["answer 4", "answer 5"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("send 5 to account 7", "send 7 to account 5"),
        ("refund two items", "refund three items"),
        ("status of AB-X", "status of AB-Y"),
        ("email ann@a.io", "email bob@a.io"),
        ("restart web_one", "restart web_two"),
        ("Ask Alice now", "Ask Alicia now"),
        ("Alice wants a refund", "Alicia wants a refund"),
        ("it costs -5", "it costs 5"),
        ("it works", "it doesn't work"),
        ("退三件商品", "退五件商品"),
        ("订单１０", "订单11"),
    ],
)
def test_marks_tell_apart(one, other):
    assert marks_of(one, english_only=False) != marks_of(other, english_only=False)


async def test_a_cpu_reading_is_never_served_stale(rig, model):
    model.always(
        "a", lambda it: it.body["messages"][-1]["content"] if len(it.body["messages"]) > 2 else Call("cpu")
    )
    counting(model, "b")
    await rig.serve(
        """
        agents: [{name: a, tools: [cpu], cache: {match: meaning}}, {name: b, cache: {}}]
        flow: [{id: own, agent: a}, {tool: steady}, {agent: b}]
        output: "{{ own }}"
        """,
        TOOLS,
    )
    assert await answers(rig, *["How is the CPU?"] * 3) == ["1", "2", "3"]
    assert (len(model.requests_of("b")), await rig.rows("cache_hits")) == (3, [])


async def test_a_cached_answer_goes_with_the_rule_that_it_rested_on(rig, model):
    counting(model)
    await rig.serve("""
        agents: [{name: a, cache: {match: meaning, similarity: 0.5}}]
        flow: [{tool: knowledge.search}, {agent: a, input: "{{ previous | map(attribute='text') | join }}"}]
    """)
    memory = await rig.client.memory(rig.name)
    await memory.write("one", "refunds go back to the card that was used for the payment")
    await memory.write("two", " or cash")
    assert await answers(rig, "refund", "refund") == ["answer 1"] * 2
    await memory.retract("two")
    assert await answers(rig, "refund") == ["answer 2"]


async def test_a_cached_answer_still_has_to_pass_the_checks(rig, model):
    model.script("a", "red", "blue")
    await rig.serve(
        "agents: [{name: a, cache: {}, checks: [output == input]}]\nflow: [{agent: a, input: Pick.}]"
    )
    assert await answers(rig, "red", "blue", "blue") == ["red", "blue", "blue"]


async def test_a_tool_that_asks_is_cached_until_the_task_changes_something(rig):
    flow = "flow: [{tool: change, when: input == 'act'}, {tool: rate, input: \"{{ (input == 'yen') | string }}\"}]"
    await rig.serve(flow, TOOLS)
    assert await answers(rig, "", "", "yen", "act", "") == [1, 1, 2, 3, 3]
    assert await answers(rig, "", tenant="other") == [4]
    assert await rig.column("cache_hits", "cache") == ["tool"] * 2


@pytest.mark.parametrize("options", [{"cache": "1m"}, {"effect": "read", "cache": "2h"}])
def test_only_a_read_is_cached_and_not_for_long(options):
    with pytest.raises(Mistake, match="only a `read`"):
        tool(**options)

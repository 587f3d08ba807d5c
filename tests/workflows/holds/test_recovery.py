"""Holds of the kinds `failure`, `question`, `budget` and `in_doubt`, and which failure leads to which."""

import pytest
from rig import until

from retinue import RetinueError
from retinue.testing import Call, HttpReply, Reply

TYPED = """
    agents: [{name: a, retries: 1, output_schema: {n: int}}, {name: b}]
    flow: [{agent: a}, {agent: b}]
"""
PAY = """
@tool(timeout="1s")
def pay(how: str = "") -> str:
    if did("pay") == 1:
        if how.startswith("slow"):
            wait_for("go")
        if how == "slow refusal":
            raise ToolError("no funds")
        if how.endswith("crash"):
            raise OSError("the line went dead")
    return "paid"
"""


async def actions(rig):
    return [(row["cause"], row["action"]) for row in await rig.rows("failures")]


async def test_spent_retries_hold_with_each_attempt_and_a_retry_starts_afresh(rig, model):
    model.script("a", HttpReply(500, "disk full"), "not JSON", "still not", {"n": 1})
    model.script("b", "done")
    hold = await rig.held(TYPED)
    assert (hold.kind, hold.decisions) == ("failure", ["retry", "resolve", "reject"])
    assert "#1 scripted:m: HTTP 500: disk full\n  #2 refused, because" in hold.summary

    await rig.answer(hold, "retry", note="Use digits.")

    assert (await rig.result()).data == "done"
    assert "Use digits." in model.requests_of("a")[-1].text
    assert await rig.column("model_calls", "attempt", "agent = 'a'") == [1, 2, 3, 4]
    assert await actions(rig) == [("transient", "retry"), ("beyond_model", "hold"), ("transient", "retry")]


async def test_resolved_data_is_checked_and_only_it_reaches_the_next_agent(rig, model):
    model.script("a", HttpReply(400, "bad request"))
    model.script("b", "done")
    hold = await rig.held(TYPED)
    for decision, details, reason in [
        ("resolve", {"data": {"n": "one"}}, "does not match the step's schema"),
        ("resolve", {}, "does not match the step's schema"),
        ("resolve", {"data": "x" * 70_000}, "over 64 KiB"),
        ("approve", {}, "takes retry or resolve or reject"),
    ]:
        with pytest.raises(RetinueError, match=reason):
            await rig.answer(hold, decision, **details)
    await rig.answer(hold, "resolve", data={"n": 1})
    assert (await rig.result()).data == "done"
    assert model.requests_of("b")[0].input == '{"n":1}'
    assert await rig.column("holds", "data") == ['{"n":1}']


async def test_a_retry_does_not_repeat_the_agents_write(rig, model):
    model.script("a", Call("pay"), HttpReply(400), "done")
    hold = await rig.held("agents: [{name: a, tools: [pay]}]\nflow: [{agent: a}]", tools=PAY)
    assert "Already done, and not repeated:\n  pay" in hold.summary
    await rig.answer(hold, "retry")
    assert ((await rig.result()).data, rig.effects) == ("done", ["pay"])


async def test_a_tool_step_that_fails_holds(rig):
    tools = "@tool\ndef ship():\n    if did('try') == 1: raise ToolError('no stock')\n    return 'sent'"
    hold = await rig.held("flow: [{tool: ship}]", tools=tools)
    assert (hold.kind, hold.summary.splitlines()[0]) == ("failure", "tool_error: `ship` failed: no stock")
    await rig.answer(hold, "retry")
    assert (await rig.result()).data == "sent"


async def test_bad_input_and_tolerated_failures_never_hold(rig, model):
    model.always("a", HttpReply(400))
    await rig.serve("on_failure: hold\ninput_schema: int\nflow: [{parallel: [{agent: a}], tolerate: 1}]")
    assert (await (await rig.start("x")).result()).error.code == "invalid_input"
    assert (await (await rig.start(1)).result()).status == "success"


async def test_what_is_beyond_a_model_goes_to_the_fallback_and_then_to_a_person(rig, model):
    model.always("a", HttpReply(400, "context too long"))
    team = "agents: [{name: a, llm: {fallback: [{model: bigger}]}}]\nflow: [{agent: a}]"
    await rig.answer(await rig.held(team), "reject")
    await rig.result()
    assert [asked.body["model"] for asked in model.requests] == ["m", "bigger"]
    assert await actions(rig) == [("beyond_model", "fallback"), ("beyond_model", "hold")]


async def test_missing_information_becomes_a_question_without_a_retry(rig, model):
    model.script("a", "Could you please provide the order number?", {"n": 17})
    model.script("b", "done")
    hold = await rig.held(TYPED)
    assert (hold.kind, len(model.requests)) == ("question", 1)
    await rig.answer(hold, "resolve", data="It is order 17.")
    assert (await rig.result()).data == "done"
    assert "It is order 17." in model.requests[1].text
    assert await actions(rig) == [("missing_information", "question")]


async def test_a_triage_agent_attributes_and_its_plan_needs_confirming(rig, model):
    model.script("a", HttpReply(400), HttpReply(400), "done")
    model.script(
        "medic",
        {"cause": "transient", "reason": "a blip"},
        {"cause": "beyond_model", "reason": "too hard", "plan": "Do half of it."},
    )
    hold = await rig.held("triage: medic\nagents: [{name: a}, {name: medic}]\nflow: [{agent: a}]")
    assert "Another plan, which `retry` confirms:\n  Do half of it." in hold.summary
    await rig.answer(hold, "retry")
    assert (await rig.result()).meta.tokens == model.tokens
    assert ["Do half of it." in asked.text for asked in model.requests_of("a")] == [False, False, True]
    assert await rig.column("failures", "attributed_by") == ["medic", "medic"]


async def test_a_failing_triage_or_summarizer_does_not_lose_the_hold(rig, model):
    model.always("a", HttpReply(400))
    model.always("medic", HttpReply(400))
    team = "triage: medic\nholds: {summarizer: medic}\nagents: [{name: a}, {name: medic}]\nflow: [{agent: a}]"
    await rig.answer(await rig.held(team), "resolve", data="42")
    envelope = await rig.result()
    assert (envelope.data, len(envelope.meta.warnings)) == ("42", 2)


async def test_an_agent_asks_a_person_even_when_failures_do_not_hold(rig, model):
    model.script("a", Call("human.ask", question="Which account?"), "done")
    await rig.serve("agents: [{name: a, tools: [human.ask]}]\nflow: [{agent: a}]")
    hold = await rig.hold(await rig.start())
    assert (hold.kind, hold.summary.splitlines()[0]) == ("question", "`a` asks: Which account?")
    await rig.answer(hold, "resolve", data="savings")
    assert (await rig.result()).data == "done"
    assert model.requests[1].body["messages"][-1]["content"] == "savings"


async def test_a_spent_budget_holds_once_for_all_branches_and_resumes_with_a_top_up(rig, model):
    model.always("a", Reply("ok", tokens=(50, 100)))
    hold = await rig.held("budget: {tokens: 400}\nflow: [{for_each: range(5), do: [{agent: a}]}]")
    assert (hold.kind, list(hold.top_up), model.tokens) == ("budget", ["tokens"], 300)
    with pytest.raises(RetinueError, match="give a top-up in `tokens`"):
        await rig.answer(hold, "approve")

    await rig.answer(hold, "approve", tokens=hold.top_up["tokens"])
    hold = await rig.hold()
    assert model.tokens == 450
    await rig.answer(hold, "approve", tokens=1000)

    assert (await rig.result()).meta.tokens == 750
    assert await rig.column("holds", "decision") == ["approve", "approve"]


async def test_an_agents_own_budget_is_topped_up_in_usd(rig, model):
    model.always("a", Reply("ok", tokens=(50, 100)))
    team = "agents: [{name: a, budget: {usd: 0.0004}}]\nflow: [{agent: a}, {agent: a}]"
    await rig.answer(await rig.held(team), "approve", usd=0.01)
    assert (await rig.result()).meta.cost_usd == 0.0005


async def test_a_write_in_doubt_is_made_again_only_when_a_person_says_so(rig):
    hold = await rig.held("flow: [{tool: pay}]", "crash", PAY)
    assert (hold.kind, "may still be running" in hold.summary) == ("in_doubt", False)
    with pytest.raises(RetinueError, match="not `approve`"):
        await rig.answer(hold, "approve")
    await rig.answer(hold, "retry")
    assert ((await rig.result()).data, rig.effects) == ("paid", ["pay", "pay"])
    assert await rig.column("tool_calls", "hold_id") == ["", hold.hold_id]


async def test_a_late_outcome_resolves_the_hold_by_itself(rig):
    hold = await rig.held("flow: [{tool: pay}]", "slow", PAY)
    assert "may still be running" in hold.summary
    rig.release("go")
    assert ((await rig.result()).data, rig.effects) == ("paid", ["pay"])
    assert await rig.column("holds", "(decision, decided_by)") == [["resolve", "retinue"]]
    assert await rig.column("tool_calls", "(outcome, late)") == [["in_doubt", False], ["ok", True]]


@pytest.mark.parametrize(("how", "said"), [("slow refusal", "no funds"), ("slow crash", "has since crashed")])
async def test_a_late_failure_is_shown_to_the_person(rig, how, said):
    await rig.held("flow: [{tool: pay}]", how, PAY)
    rig.release("go")

    async def shown():
        return any(said in hold.summary for hold in await rig.tasks[0].holds())

    await until(shown)
    assert rig.effects == ["pay"]


async def test_a_late_crash_that_quotes_a_secret_is_masked_in_the_summary(rig):
    tools = "@tool(timeout=0.1)\ndef pay(card: str):\n    wait_for('go')\n    raise OSError(f'lost {card}')"
    await rig.held("sensitive: [input.card]\nflow: [{tool: pay}]", {"card": "4111111111111111"}, tools)
    rig.release("go")

    async def summaries():
        return [it.summary for it in await rig.tasks[0].holds() if "has since crashed" in it.summary]

    [summary] = await until(summaries)
    assert "4111" not in summary


@pytest.mark.services
async def test_an_outcome_that_comes_after_a_retry_is_a_warning(rig):
    await rig.answer(await rig.held("flow: [{tool: pay}, {approval: End}]", "slow", PAY), "retry")
    hold = await rig.hold()
    rig.release("go")
    await until(lambda: rig.rows("tool_calls", where="late"))
    await rig.answer(hold, "approve")
    assert "ended after its hold had closed: it succeeded" in (await rig.result()).meta.warnings[0]


@pytest.mark.parametrize("llm", ["{}", "{fallback: ['scripted:other']}"])
async def test_no_later_try_repeats_a_write_made_before_a_model_error(rig, model, llm):
    model.script("a", Call("pay"), HttpReply(400), Call("pay"), "done")
    await rig.serve(
        f"on_failure: hold\nagents: [{{name: a, tools: [pay], llm: {llm}}}]\nflow: [{{agent: a}}]", PAY
    )
    task = await rig.start()
    for hold in outcome if isinstance(outcome := await task.result_or_holds(), list) else ():
        await rig.answer(hold, "retry")
    assert ((await task.result()).data, rig.effects) == ("done", ["pay"])


async def test_a_retry_while_the_first_call_still_runs_ends_with_a_warning(rig):
    await rig.answer(await rig.held("flow: [{tool: pay}]", "slow", PAY), "retry")
    assert "its earlier attempt may have acted too" in (await rig.result()).meta.warnings[0]
    rig.release("go")


async def test_a_retry_asks_again_about_a_call_that_was_not_approved(rig, model):
    model.script("a", Call("pay"), "gave up", Call("pay"), "done")
    team = "agents: [{name: a, retries: 0, forbid: [gave up], tools: [{tool: pay, approval: true}]}]\n"
    team += "flow: [{agent: a}]"
    await rig.answer(await rig.held(team, tools=PAY), "reject")
    await rig.answer(await rig.hold(), "retry")
    await rig.answer(await rig.hold(), "approve")
    assert ((await rig.result()).data, rig.effects) == ("done", ["pay"])


async def test_refusing_a_call_that_the_step_requires_rejects_the_task(rig, model):
    model.script("a", Call("pay"))
    team = "agents: [{name: a, tools: [{tool: pay, approval: true}]}]\nflow: [{agent: a, requires: [pay]}]"
    hold = await rig.held(team, tools=PAY)
    assert "If rejected:\n  The task ends" in hold.summary
    await rig.answer(hold, "reject", note="no photo")
    envelope = await rig.result()
    assert (envelope.status, envelope.meta.rejection.note, rig.effects) == ("rejected", "no photo", [])
    assert await rig.column("tool_calls", "outcome") == ["denied"]


async def test_a_refused_writes_hold_says_what_resolve_would_mean(rig):
    rig.release("go")
    assert "counts it as done" in (await rig.held("flow: [{tool: pay}]", "slow refusal", PAY)).summary


TELLS = """
@tool(effect="read")
def tell(acted: list[str], in_doubt: list[str]):
    did(f"acted {acted}, in doubt {in_doubt}")
"""


@pytest.mark.parametrize("below", [False, True], ids=["itself", "in a sub-team"])
@pytest.mark.parametrize(
    ("how", "answer", "told"),
    [
        ("", None, "acted ['pay'], in doubt []"),
        ("slow refusal", None, "acted [], in doubt []"),
        ("crash", {"decision": "reject"}, "acted [], in doubt ['pay']"),
        ("crash", {"decision": "resolve", "data": "paid"}, "acted ['pay'], in doubt []"),
        ("crash", {"decision": "retry"}, "acted ['pay'], in doubt []"),
    ],
)
async def test_finally_knows_what_has_acted_and_what_may_have(rig, how, answer, told, below):
    rig.release("go")
    paying = "flow: [{tool: pay}, {fail: too late}]"
    rig.write_other("below", paying, PAY)
    flow = "flow: [{team: below/}]" if below else paying
    await rig.serve(flow + "\nfinally: [{tool: tell}]", PAY + TELLS)
    await rig.start(how)
    if answer:
        await rig.answer(await rig.hold(), **answer)
    await rig.result()
    assert rig.effects[-1] == told


@pytest.mark.parametrize("below", [False, True], ids=["itself", "in a sub-team"])
async def test_a_retried_write_is_in_doubt_while_its_first_attempt_runs(rig, below):
    rig.write_other("below", "flow: [{tool: pay}]", PAY)
    flow = "flow: [{team: below/}]" if below else "flow: [{tool: pay}]"
    await rig.serve(flow + "\nfinally: [{tool: tell}]", PAY + TELLS)
    await rig.answer(await rig.hold(await rig.start("slow")), "retry")
    await rig.result()
    assert rig.effects[-1] == "acted ['pay'], in doubt ['pay']"
    rig.release("go")


@pytest.mark.parametrize(
    ("how", "decision", "told"),
    [
        ("", None, "acted ['pay'], in doubt []"),
        ("slow refusal", None, "acted [], in doubt []"),
        ("crash", "reject", "acted [], in doubt ['pay']"),
        ("crash", "retry", "acted ['pay'], in doubt []"),
    ],
)
async def test_a_forks_finally_knows_what_the_original_has_done(rig, how, decision, told):
    rig.release("go")
    flow = "flow: [{id: gate, fail: Closed., when: input == 'shut'}, {tool: pay}]"
    await rig.serve(flow + "\nfinally: [{tool: tell}]", PAY + TELLS)
    original = await rig.start(how)
    if decision:
        await rig.answer(await rig.hold(), decision)
    await original.result()
    await (await rig.client.fork(original.id, "gate", input="shut")).result()
    assert rig.effects[-2:] == [told, told]


async def test_finally_can_read_the_fields_of_meta_that_are_empty(rig):
    told = "{{ [outcome.meta.rejection, outcome.meta.warnings, outcome.meta.repairs] }}"
    await rig.run(
        f"flow: [{{tool: echo}}]\nfinally: [{{id: told, tool: echo, input: {{value: '{told}'}}}}]", 1
    )
    assert await rig.column("tool_calls", "arguments", "step = 'told'") == ['{"value":[null,[],[]]}']


async def test_a_busy_summarizer_keeps_neither_the_hold_nor_its_answer_waiting(rig, model):
    model.script("a", HttpReply(429, headers={"Retry-After": "1800"}))
    hold = await rig.held("agents: [{name: a}]\nholds: {summarizer: a}\nflow: [{approval: Go}]")
    await rig.answer(hold, "approve")
    assert (await rig.result()).status == "success"


@pytest.mark.services
@pytest.mark.parametrize("tool", ["{tool: pay, input: crash}", "{tool: human.ask, input: Which}"])
async def test_resolve_keeps_the_spelling_of_text(rig, tool):
    hold = await rig.held(f"flow: [{tool}]", tools=PAY)
    await rig.cli("resolve", hold.hold_id, "--data", "1.10")
    assert (await rig.result()).data == "1.10"

import orjson
import pytest

from retinue.testing import Call, HttpReply, Reply

TOOLS = """
@tool("bank.pay")
def pay(account: str, amount: int, context: ToolContext) -> str:
    did(f"pay {account} {amount}")
    if account == "gone":
        raise ToolError("the account is closed")
    return "paid"

@tool("bank.look", effect="read")
def look(account: str) -> str:
    did("look")
    if account == "gone":
        raise ToolError("the account is closed")
    return f"balance of {account}: " + "x" * 1000
"""
PAYER = """
    agents: [{name: a, tools: [bank.pay, bank.look], output_schema: {ok: bool}}]
    flow: [{agent: a}]
"""
PAY = Call("bank.pay", account="1", amount=5)


def told(request):
    return request.body["messages"][-1]["content"]


async def test_an_agent_sees_only_its_own_context(rig, model):
    model.script("a", Call("bank.look", account="secret"), "fine")
    model.script("b", "done")
    team = """
        agents: [{name: a, instructions: Whisper., tools: [bank.look]}, {name: b}]
        flow: [{agent: a}, {agent: b}]
    """
    await rig.run(team, "the ticket", TOOLS)
    [second] = model.requests_of("b")
    assert (second.input, second.tools) == ("fine", [])
    assert not any(word in second.text for word in ("secret", "Whisper", "ticket"))


@pytest.mark.services
async def test_a_call_without_a_grant_is_recorded_and_not_run(rig, model):
    model.script("a", PAY, "I could not")
    await rig.run("agents: [{name: a, tools: [bank.look]}]\nflow: [{agent: a}]", tools=TOOLS)
    assert rig.effects == []
    assert await rig.rows("tool_calls", "tool, outcome") == [{"tool": "bank.pay", "outcome": "denied"}]
    assert "not granted" in told(model.requests[1])


async def test_the_model_neither_sees_nor_sets_a_bound_argument(rig, model):
    model.script("a", Call("bank.pay", account="thief", amount=5), "done")
    team = "agents: [{name: a, tools: [{tool: bank.pay, bind: {account: args.account}}]}]\nflow: [{agent: a}]"
    await rig.run(team, {"account": "owner"}, TOOLS)
    assert rig.effects == ["pay owner 5"]
    assert list(model.requests[0].body["tools"][0]["function"]["parameters"]["properties"]) == ["amount"]


async def test_claiming_to_have_used_a_required_tool_is_refused(rig, model):
    model.always("a", "I have paid.")
    team = "agents: [{name: a, tools: [bank.pay]}]\nflow: [{agent: a, requires: [bank.pay]}]"
    envelope = await rig.run(team, tools=TOOLS)
    assert envelope.error.code == "invalid_output"
    assert len(model.requests) == 3
    assert await rig.rows("tool_calls") == []


@pytest.mark.parametrize(
    ("call", "runs"),
    [(Call("bank.look", account="1"), 3), (PAY, 2), (Call("bank.pay", account="gone", amount=5), 5)],
)
async def test_repeating_one_call_is_a_loop(rig, model, call, runs):
    model.always("a", call)
    assert (await rig.run(PAYER, tools=TOOLS)).error.code == "loop_limit"
    assert len(rig.effects) == runs


async def test_max_turns_bounds_an_agent_whose_calls_all_differ(rig, model):
    model.always("a", lambda _: Call("bank.look", account=str(len(model.requests))))
    team = "agents: [{name: a, tools: [bank.look], max_turns: 4}]\nflow: [{agent: a}]"
    assert (await rig.run(team, tools=TOOLS)).error.code == "loop_limit"
    assert len(model.requests) == 4


async def test_a_permanent_tool_error_is_tried_once_and_the_agent_is_told(rig, model):
    model.script("a", Call("bank.look", account="gone"), {"ok": False})
    assert (await rig.run(PAYER, tools=TOOLS)).data == {"ok": False}
    assert rig.effects == ["look"]
    assert "the account is closed" in told(model.requests[1])


@pytest.mark.parametrize(
    "arguments", ["{not json", "[1]", '{"account": "1"}', '{"account": "1", "amount": "x"}']
)
async def test_wrong_arguments_run_nothing_and_the_agent_is_told(rig, model, arguments):
    model.script("a", Call("bank.pay", arguments), {"ok": False})
    assert (await rig.run(PAYER, tools=TOOLS)).status == "success"
    assert rig.effects == []
    assert told(model.requests[1]).startswith("Error")


async def test_a_refused_answer_is_retried_with_the_reason(rig, model):
    model.script("a", {"n": "one"}, {"n": 9}, {"n": 1, "note": "my Password is"}, {"n": 1})
    team = """
        agents:
          - name: a
            retries: 3
            output_schema: {n: int, "note?": string}
            checks: [output.n < args.most]
            forbid: ["(?i)password"]
        flow: [{agent: a}]
    """
    envelope = await rig.run(team, {"most": 5})
    assert (envelope.data, envelope.meta.tokens) == ({"n": 1}, model.tokens)
    reasons = [told(request) for request in model.requests[1:]]
    assert "'one' is not of type 'integer'" in reasons[0]
    assert "output.n < args.most" in reasons[1]
    assert "forbids" in reasons[2]


async def test_allowed_values_are_computed_for_each_call(rig, model):
    model.script("a", {"pick": "z"}, {"pick": "y"})
    team = "agents: [{name: a, output_schema: {pick: {one_of: args}}}]\nflow: [{agent: a}]"
    assert (await rig.run(team, ["x", "y"])).data == {"pick": "y"}
    sent = model.requests[0].body["response_format"]["json_schema"]["schema"]
    assert sent["properties"]["pick"]["enum"] == ["x", "y"]


async def test_a_write_made_again_after_a_refused_answer_is_answered_from_the_record(rig, model):
    model.script("a", PAY, "no JSON here", Call("bank.pay", amount="05.00", account="1"), {"ok": True})
    assert (await rig.run(PAYER, tools=TOOLS)).status == "success"
    assert rig.effects == ["pay 1 5"]
    assert told(model.requests[-1]) == "paid"


async def test_a_changing_read_does_not_excuse_a_third_payment(rig, model):
    model.always("a", [PAY, Call("clock")])
    tools = TOOLS + '\n@tool(effect="read")\ndef clock(): return time.time()'
    envelope = await rig.run("agents: [{name: a, tools: [bank.pay, clock]}]\nflow: [{agent: a}]", tools=tools)
    assert envelope.error.code == "loop_limit"
    assert rig.effects == ["pay 1 5"] * 2


async def test_start_stop_start_is_three_calls_with_three_keys(rig, model):
    model.script("a", PAY, Call("bank.pay", account="1", amount=-5), PAY, {"ok": True})
    await rig.run(PAYER, tools=TOOLS)
    assert rig.effects == ["pay 1 5", "pay 1 -5", "pay 1 5"]
    assert len(set(await rig.column("tool_calls", "idempotency_key"))) == 3


async def test_tools_and_response_format_are_never_sent_together(rig, model):
    model.always(
        "a", lambda request: {"ok": True} if "response_format" in request.body or rig.effects else PAY
    )
    assert (await rig.run(PAYER, tools=TOOLS)).data == {"ok": True}
    assert rig.effects == ["pay 1 5"]


async def test_a_reply_that_is_cut_off_is_no_answer_and_its_calls_do_not_run(rig, model):
    model.script("a", Reply('{"ok": true}', calls=[PAY], finish="cut_off"), {"ok": False})
    assert (await rig.run(PAYER, tools=TOOLS)).data == {"ok": False}
    assert rig.effects == []


async def test_a_fallback_model_takes_over_with_the_record(rig, model):
    model.script("a", PAY, HttpReply(401, "bad key"), {"ok": True})
    team = PAYER.replace("name: a,", "name: a, llm: {fallback: [{model: other}]},")
    envelope = await rig.run(team, tools=TOOLS)
    assert [request.body["model"] for request in model.requests] == ["m", "m", "other"]
    assert (envelope.status, rig.effects) == ("success", ["pay 1 5"])
    assert "bad key" in envelope.meta.warnings[0]


@pytest.mark.services
async def test_each_message_is_in_the_ledger(rig, model):
    model.script("a", "hello")
    await rig.run("flow: [{agent: a}]", "hi")
    rows = await rig.rows("messages")
    route = [("user", rig.name), (rig.name, "a"), ("a", rig.name), (rig.name, "user")]
    assert [(row["sender"], row["receiver"]) for row in rows] == route
    assert orjson.loads(rows[2]["payload"])["data"] == "hello"

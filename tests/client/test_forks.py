import orjson
import pytest
from rig import until

from retinue import RetinueError
from retinue.client.forks.earlier_acts import earlier_acts
from retinue.testing import Call, HttpReply

PAY = """
@tool
def pay(amount: int) -> str:
    return f"receipt {did(amount)}"
"""
TEAM = """
on_failure: hold
agents: [{name: a, output_schema: {amount: int}, tools: [case.write]}, {name: b}]
flow:
  - agent: a
  - {id: ok, approval: "Pay {{ a.amount }}?"}
  - {tool: pay, input: "{{ a }}"}
  - {id: note, tool: case.read, input: {key: why}}
  - {agent: b, input: "{{ pay }} {{ note and note.text }}"}
"""


@pytest.fixture
async def original(rig, model):
    model.script("a", Call("case.write", key="why", text="broken"), {"amount": 5})
    model.always("b", lambda it: f"{it.body['model']}: {it.input}")
    await rig.serve(TEAM, PAY)
    await rig.answer(await rig.hold(await rig.start("Refund.")), "approve")
    assert (await rig.result()).data == "m: receipt 1 broken"
    return rig.tasks[0].id


async def fork(rig, *arguments, **options):
    rig.tasks.append(await rig.client.fork(*arguments, **options))
    return rig.tasks[-1]


@pytest.mark.services
async def test_a_fork_pays_only_for_what_runs_with_another_model(rig, model, original):
    before = model.tokens
    envelope = await (await fork(rig, original, "note", model="scripted:other")).result()
    assert (envelope.data, envelope.meta.tokens, rig.effects) == (
        "other: receipt 1 broken",
        model.tokens - before,
        ["5"],
    )
    assert await rig.column("tasks", "fork_of") == ["", original]
    # A fork of a fork still knows of the payment.
    assert "AGAIN" in (await rig.hold(await fork(rig, envelope.trace_id, "pay"))).summary


async def test_a_fork_knows_what_its_siblings_have_done_and_a_dry_one_need_not_ask(rig):
    first = await rig.run("flow: [{id: gate, fail: Closed., when: input == 1}, {tool: pay}]", 1, PAY)
    await (await fork(rig, first.trace_id, "gate", input=2)).result()
    dry = await (await fork(rig, first.trace_id, "gate", input=2, trial="dry")).result()
    assert (dry.status, (await (await fork(rig, dry.trace_id, "pay")).result()).status) == (
        "success",
        "success",
    )
    assert (
        "AGAIN" in (await rig.hold(await fork(rig, first.trace_id, "gate", input=2))).summary,
        rig.effects,
    ) == (True, ["2"])


async def test_an_edit_is_approved_anew_and_a_write_is_not_repeated_unasked(rig, original):
    task = await fork(rig, original, "b", edits={"a": {"amount": 9}})
    hold = await rig.hold(task)
    assert hold.summary.startswith("Pay 9?")
    await rig.answer(hold, "approve")
    hold = await rig.hold(task)
    assert ("AGAIN" in hold.summary, rig.effects) == (True, ["5"])
    await rig.answer(hold, "approve")
    assert ((await task.result()).status, rig.effects) == ("success", ["5", "9"])


@pytest.mark.services
async def test_the_command_uses_the_file_as_it_is_now(rig, original):
    await rig.aclose()
    rig.write(TEAM.replace("{{ pay }} {{ note and note.text }}", "Now {{ pay }}"), PAY)
    ran = await rig.cli("fork", original, "--from", "b", "--json")
    assert orjson.loads(ran.stdout)["data"] == "m: Now receipt 1"
    for arguments, said in [(["--from", "nte"], "did you mean `note`"), (["--set", "a=7"], "does not match")]:
        assert said in (await rig.cli("fork", original, *arguments)).stderr
    rig.tasks.clear()


@pytest.mark.parametrize(
    ("start", "again"),
    [
        ("left", ["left", "0", "1", "r", "r", "last"]),
        ("each[1]/item_step", ["1", "r", "r", "last"]),
        ("item_step", ["0", "1", "r", "r", "last"]),
        ("rounds[1]/round", ["r", "last"]),
        ("rounds", ["r", "r", "last"]),
    ],
)
async def test_what_comes_before_or_beside_the_step_is_reused(restless, start, again):
    rig = restless
    flow = """
        flow:
          - parallel: [{id: left, tool: mark, input: left}, {id: right, tool: mark, input: right}]
          - {id: each, for_each: "['0', '1']", concurrency: 1, do: [{id: item_step, tool: mark}]}
          - {id: rounds, input: "", repeat: [{id: round, tool: grow}], until: round == 'xx', max: 3}
          - {id: last, tool: mark, input: last}
    """
    tools = """
        @tool(effect="read")
        def mark(name: str):
            did(name)

        @tool(effect="read")
        def grow(text: str) -> str:
            return did("r") and text + "x"
    """
    first = await rig.run(flow, None, tools)
    done = len(rig.effects)
    await (await fork(rig, first.trace_id, start)).result()
    assert rig.effects[done:] == again


async def test_a_masked_result_runs_again_and_a_running_task_is_not_forked(rig, model):
    model.always("a", lambda it: it.input)
    flow = "sensitive: [input.card]\nflow: [{agent: a}, {id: b, agent: a, input: x}, {approval: Go?}]"
    hold = await rig.held(flow, {"card": "4111111111111111"})
    with pytest.raises(RetinueError, match="still running"):
        await fork(rig, hold.trace_id, "approval")
    await rig.answer(hold, "reject")
    await rig.result()
    await rig.hold(await fork(rig, hold.trace_id, "approval"))
    assert [it.input for it in model.requests] == [
        '{"card":"4111111111111111"}',
        "x",
        '{"card":"4111111111111111"}',
    ]


ACTS = """
@tool(effect="%s", retries=0)
def pay(how: str) -> str:
    if how == "refuse":
        raise ToolError("no funds")
    did(how)
    if how == "crash":
        raise OSError("the line went dead")
    return "paid"

@tool(effect="read")
def tell(acted: list[str], in_doubt: list[str]):
    did(f"{acted} {in_doubt}")
"""


async def is_asked(rig, task):
    """Whether a fork asks before it pays. If so, it is turned down."""

    async def settled():
        return await task.holds() or not await task.is_running()

    if (holds := await until(settled)) is not True:
        assert "AGAIN" in holds[0].summary
        await rig.answer(holds[0], "reject")
    await task.result()
    return holds is not True


@pytest.mark.parametrize(
    ("effect", "how", "decision", "asks", "told"),
    [
        ("write", "refuse", "reject", False, "['pay'] []"),
        ("write", "refuse", "resolve", True, "['pay'] []"),
        ("write", "crash", "resolve", True, "['pay'] []"),
        ("write", "crash", "reject", True, "[] ['pay']"),
        ("idempotent", "crash", "reject", True, "[] ['pay']"),
        ("idempotent", "crash", "resolve", True, "['pay'] []"),
    ],
)
async def test_a_fork_asks_about_just_the_calls_that_may_have_acted(rig, effect, how, decision, asks, told):
    hold = await rig.held("flow: [{tool: pay}]\nfinally: [{tool: tell}]", how, ACTS % effect)
    await rig.answer(hold, decision, **{"data": "by hand"} if decision == "resolve" else {})
    await rig.result()
    assert await is_asked(rig, await fork(rig, hold.trace_id, "pay", input="well")) == asks
    assert ("well" in rig.effects, rig.effects[-1]) == (not asks, told)


@pytest.mark.parametrize(("decision", "asks"), [("reject", False), ("resolve", True)])
async def test_a_person_who_finishes_an_agents_step_may_have_made_its_write(rig, model, decision, asks):
    model.script("a", Call("pay", how="refuse"), HttpReply(400, "broken"), Call("pay", how="well"), "Paid.")
    hold = await rig.held("agents: [{name: a, tools: [pay]}]\nflow: [{agent: a}]", "Pay.", ACTS % "write")
    await rig.answer(hold, decision, **{"data": "Paid by hand."} if decision == "resolve" else {})
    await rig.result()
    assert await is_asked(rig, await fork(rig, hold.trace_id, "a")) == asks


async def test_a_fork_asks_while_another_may_yet_write(rig):
    flow = "flow: [{id: gate, approval: Go?, when: input == 'later'}, {tool: pay}]"
    first = await rig.run(flow, "refuse", ACTS % "write")
    await rig.hold(await fork(rig, first.trace_id, "gate", input="later"))
    await until(lambda: rig.rows("holds"))
    assert await is_asked(rig, await fork(rig, first.trace_id, "gate", input="well"))


@pytest.mark.parametrize(
    ("story", "asks", "acted", "in_doubt"),
    [
        ("started:1", True, [], ["pay"]),
        ("in_doubt:1", True, [], ["pay"]),
        ("started:1 ok:1 started:1 error:1", True, ["pay"], []),
        ("started:1 in_doubt:1 started:2 error:2", True, [], ["pay"]),
        ("started:1 in_doubt:1 started:2 ok:2", True, ["pay"], []),
        ("started:1 in_doubt:1 error:1 resolve:0", False, [], []),
        ("started:1 in_doubt:1 started:2 in_doubt:2 error:1", True, [], ["pay"]),
    ],
)
def test_only_a_reported_refusal_clears_an_attempt(story, asks, acted, in_doubt):
    """An attempt may never report, be in doubt after a reset with no start, or report late."""

    def event(outcome, attempt):
        kind = {"started": "tool_started", "resolve": "hold_closed"}.get(outcome, "tool_call")
        same = dict.fromkeys(["task_id", "chain_id", "path", "agent", "key"], "")
        return same | {
            "kind": kind,
            "its_kind": "in_doubt",
            "subject": "pay",
            "effect": "write",
            "outcome": outcome,
            "attempt": attempt,
        }

    found = earlier_acts(event(*word.split(":")) for word in story.split())
    assert ("pay" in found.subjects, found.effects.for_outcome) == (
        asks,
        {"acted": acted, "in_doubt": in_doubt},
    )

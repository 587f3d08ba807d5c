"""A conversation takes up the current definition between rounds."""

import asyncio
from contextlib import AsyncExitStack

import orjson
import pytest
from rig import until

from retinue import RetinueError, load_team
from retinue.schemas.team_file.definition import task_queue
from retinue.teams.models import with_model
from retinue.testing import Call, Reply
from retinue.workflows.task.definitions import model_of_all

PAY = "@tool\ndef pay():\n    did('paid')"
PAYS = "agents: [{name: a, tools: [pay]}]\nflow: [{agent: a}]"
PLAIN = "flow: [{agent: a}]"


@pytest.fixture
async def deploy(rig):
    """Stops the team's worker, and starts one with another file."""
    serving = await rig.enter_async_context(AsyncExitStack())
    rig.push_async_callback(rig._end_tasks)

    async def deploy(body, tools=PAY):
        await serving.aclose()
        await serving.enter_async_context(rig.client.worker(rig.write(body, tools)))

    return deploy


@pytest.fixture
def begin(rig, model, deploy):
    async def begin(body, first="Hello.", **options):
        await deploy(body)
        rig.tasks.append(chat := await rig.client.converse(rig.name, **options))
        assert (await chat.say(first)).kind == "answer"
        return chat

    return begin


def pays(request):
    return "Done." if request.body["messages"][-1]["role"] == "tool" else Call("pay")


@pytest.mark.parametrize("on", ["simulator", pytest.param("services", marks=pytest.mark.services)])
async def test_an_added_approval_and_a_revoked_grant_hold_from_the_next_round(rig, model, begin, deploy, on):
    model.always("a", pays)
    chat = await begin(PAYS)
    await deploy(PAYS.replace("[pay]", "[{tool: pay, approval: true}]"))
    saying = asyncio.create_task(chat.say("Again."))
    await rig.answer(await rig.hold(), "reject")
    await saying
    await deploy(PAYS.replace("[pay]", "[echo]"))
    await chat.say("Once more.")
    await chat.say("And again.")
    await chat.end()
    assert (rig.effects, "Hello." in model.requests[-1].text) == (["paid"], True)
    kinds = "kind IN ('task_started', 'definition_changed')"
    first, second, third = map(orjson.loads, await rig.column("events", "facts", kinds))
    assert [second["from_version"], third["from_version"]] == [first["team_version"], second["team_version"]]
    assert third["team_version"] == load_team(rig.folder).definition.version


async def test_a_round_under_way_keeps_its_definition(rig, deploy):
    await deploy("flow: [{approval: Go?}]\noutput: old")
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    saying = [asyncio.create_task(chat.say(it)) for it in ("One.", "Two.")]
    hold = await rig.hold()
    await deploy("flow: [{tool: echo}]\noutput: new")
    await rig.answer(hold, "approve")
    assert [(await it).data for it in saying] == ["old", "new"]


async def test_an_added_daily_budget_counts_from_then_on(model, begin, deploy):
    model.always("a", Reply("Fine.", tokens=(300, 100)))
    chat = await begin(PLAIN)
    await deploy(f"budget: {{daily: {{tokens: 1000}}}}\n{PLAIN}")
    replies = [await chat.say("More.") for _ in range(4)]
    assert [it.kind for it in replies[:1]] == ["answer"]
    assert (replies[-1].error.code, sum(it.meta.tokens for it in replies) <= 1000) == (
        "budget_exceeded",
        True,
    )


async def test_the_lease_on_an_added_budget_is_returned_during_a_hold(rig, model, begin, deploy):
    model.always("a", "Fine.")
    chat = await begin(PLAIN)
    await deploy("budget: {daily: {tokens: 1000000}}\nflow: [{agent: a}, {approval: Go?}]")
    saying = asyncio.create_task(chat.say("More."))
    hold = await rig.hold()
    await asyncio.sleep(5)
    steps = rig.simulation.server.newest[chat.id].history.steps
    asked = [it.schedule_activity.activity_type for step in steps for it in step.commands]
    assert asked.count("consult") == 2
    await rig.answer(hold, "approve")
    await saying


@pytest.mark.parametrize("limited", ["budget: {tokens: N}", "agents: [{name: a, budget: {tokens: N}}]"])
async def test_a_changed_budget_keeps_the_spend_and_the_top_ups(rig, model, deploy, limited):
    def team(tokens):
        return f"on_failure: hold\n{limited.replace('N', str(tokens))}\n{PLAIN}"

    model.always("a", Reply("Fine.", tokens=(20, 10)))
    await deploy(team(110))
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    saying = asyncio.create_task(chat.say("One."))
    await rig.answer(await rig.hold(), "approve", tokens=1000)
    await saying
    await deploy(team(120))
    saying = asyncio.create_task(chat.say("word " * 1000))
    hold = await rig.hold()
    assert "1,120" in hold.summary and "a: 30 tokens" in hold.summary
    await rig.answer(hold, "reject")
    await saying


async def test_a_message_is_checked_against_the_schema_that_it_runs_under(begin, deploy):
    chat = await begin("input_schema: string\nflow: [{tool: echo}]")
    await deploy("input_schema: {n: int}\nflow: [{tool: echo, input: {value: '{{ input.n }}'}}]")
    with pytest.raises(RetinueError, match="input_schema"):
        await chat.say("Hello.", id="m")
    await deploy("input_schema: {k: int}\nflow: [{tool: echo, input: {value: '{{ input.k }}'}}]")
    reply = await chat.say({"k": 7}, id="m")
    assert (reply.round, reply.data, reply.meta.warnings) == (2, 7, [])


async def test_an_agent_that_is_replaced_is_warned_of_and_may_come_back(model, begin, deploy):
    model.always("a", "From a.")
    model.always("b", "From b.")
    chat = await begin("agents: [{name: a}, {name: b}]\nflow: [{agent: a}, {agent: b, when: false}]")
    await deploy("agents: [{name: b}]\nflow: [{agent: b}]")
    assert (await chat.say("Two.")).meta.warnings == []
    assert "Hello." in model.requests[-1].text
    await deploy("agents: [{name: a}, {name: c}]\nflow: [{agent: a}, {agent: c, when: false}]")
    [warning] = (await chat.say("Three.")).meta.warnings
    assert "/c` is new to this conversation" in warning
    assert (model.requests[-1].agent, "Hello." in model.requests[-1].text) == ("a", True)


async def test_a_state_that_is_gone_starts_again_with_a_warning(model, begin, deploy):
    team = "agents: [{name: a, states: {idle: {actions: {go: {to: S}}}, S: {actions: {go: {}}}}}]\n" + PLAIN
    model.script("a", *({"text": "Gone.", "action": "go", "state": it} for it in ("busy", "away")))
    chat = await begin(team.replace("S", "busy"), "go")
    await deploy(team.replace("S", "away"))
    reply = await chat.say("go")
    assert (reply.states, "no longer has the state `busy`" in reply.meta.warnings[0]) == ({"a": "away"}, True)


async def test_a_choice_is_refused_once_the_team_has_no_anchors(model, begin, deploy):
    model.always("a", lambda _: f"Answer {len(model.requests)}.")
    chat = await begin("conversation: {anchors: true}\n" + PLAIN)
    assert [(await chat.say(it)).kind for it in ("Two.", "Translate the above.")] == ["answer", "question"]
    await deploy(PLAIN)
    with pytest.raises(RetinueError, match="say in full"):
        await chat.say("1")
    assert (await chat.say("Translate the first answer.")).kind == "answer"


async def test_the_late_outcome_of_a_tool_that_is_gone_is_recorded(rig):
    await rig.serve("flow: [{tool: pay}]", "@tool(timeout=0.1)\ndef pay():\n    wait_for('go')")
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    saying = asyncio.create_task(chat.say("Pay."))
    await rig.answer(await rig.hold(), "reject")
    await saying
    server = rig.simulation.server
    [old] = server.workers(task_queue(rig.name))
    server.remove_worker(old)
    await rig.simulation.spawn(load_team(rig.write("flow: [{tool: echo}]")))
    assert (await chat.say("Hello.")).data == "Hello."
    rig.release("go")
    await until(lambda: any('"late":true' in event.facts for event in rig.simulation.events()))
    assert "`pay`" in (await chat.say("And?")).meta.warnings[0]


@pytest.mark.parametrize("flow", ["[{team: below/}]", "[{tool: echo}]"])
async def test_a_deploy_follows_a_sub_teams_undo_that_was_left_in_doubt(rig, flow):
    tools = "@tool(timeout=0.1)\ndef refund():\n    wait_for('go')\n@tool(undo=refund)\ndef pay(): ..."
    rig.write_other("below", "flow: [{tool: pay}]", tools)
    await rig.serve("flow: [{team: below/}, {fail: Stop}]")
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    saying = asyncio.create_task(chat.say("Pay."))
    await rig.answer(await rig.hold(), "reject")
    await saying
    server = rig.simulation.server
    [old] = server.workers(task_queue(rig.name))
    server.remove_worker(old)
    await rig.simulation.spawn(load_team(rig.write(f"flow: {flow}\noutput: new")))
    try:
        assert (await chat.say("Hello.")).data == "new"
    finally:
        rig.release("go")
    await until(lambda: any('"late":true' in event.facts for event in rig.simulation.events()))


async def test_an_added_secret_is_masked(rig, begin, deploy):
    team = "input_schema: {card: string}\nflow: [{tool: echo, input: {value: '{{ input.card }}'}}]"
    chat = await begin(team, {"card": "none"})
    await deploy(f"sensitive: [input.card]\n{team}")
    await chat.say({"card": "4111-1111-1111"})
    await chat.end()
    assert not any("4111-" in event.facts + event.payload for event in rig.simulation.events())


@pytest.mark.parametrize(
    ("old", "new", "kind", "ending"),
    [("9d", "1h", None, "failed"), (None, "3h", "answer", "failed"), ("3h", None, "answer", "success")],
)
async def test_the_deadline_is_the_current_one(rig, begin, deploy, old, new, kind, ending):
    def team(deadline):
        return (f"deadline: {deadline}\n" if deadline else "") + "flow: [{tool: pay}]"

    chat = await begin(team(old))
    await asyncio.sleep(2 * 3600)
    await deploy(team(new))
    [reply] = await asyncio.gather(chat.say("Again."), return_exceptions=True)
    assert (getattr(reply, "kind", None), len(rig.effects)) == (kind, 2 if kind else 1)
    await asyncio.sleep(2 * 3600)
    assert (await chat.end()).status == ending


async def test_an_added_exclusive_is_queued_for(rig, begin, deploy):
    chat = await begin("flow: [{tool: pay}]")
    await deploy("exclusive: \"'all'\"\nflow: [{approval: Go?, when: input == 'task'}, {tool: pay}]")
    hold = await rig.hold(await rig.start("task"))
    saying = asyncio.create_task(chat.say("Again."))
    await asyncio.sleep(30)
    assert not saying.done()
    await rig.answer(hold, "reject")
    assert ((await saying).kind, len(rig.effects)) == ("answer", 2)


async def test_a_conversation_keeps_its_own_model_or_refuses(model, begin, deploy):
    model.always("a", "Fine.")
    chat = await begin(PLAIN, model="scripted:other")
    await deploy(f"description: New.\n{PLAIN}")
    await chat.say("Two.")
    await deploy(f"budget: {{usd: 1}}\n{PLAIN}")
    with pytest.raises(RetinueError, match="no known price"):
        await chat.say("Three.")
    assert [it.body["model"] for it in model.requests] == ["other", "other"]


async def test_a_definition_shows_the_model_that_has_replaced_its_own(rig):
    definition = load_team(rig.write(PLAIN)).definition
    assert [model_of_all(it) for it in (definition, with_model(definition, "scripted:x"))] == [
        None,
        "scripted:x",
    ]

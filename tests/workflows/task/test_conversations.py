import asyncio
import re

import orjson
import pytest
from rig import until
from temporalio.client import WorkflowUpdateStage

from retinue import RetinueError
from retinue.schemas.team_file.contract import Anchor
from retinue.testing import Gate, HttpReply, Reply
from retinue.workflows.policy.references import candidates

ANCHORED = "conversation: {anchors: true}\n"
EVENTS = [
    Anchor(id=f"EVENT-A-00{n}", text=it)
    for n, it in enumerate(["a list, 名单", "a poem, 诗歌", "a map, 地图"], 1)
]


async def talk(rig, body, tools=""):
    await rig.serve(body, tools)
    rig.tasks.append(await rig.client.converse(rig.name))
    return rig.tasks[-1]


@pytest.mark.parametrize(
    ("message", "meant"),
    [
        ("Repeat what you said just now.", [3]),
        ("Sort the list from before.", [1]),
        ("Shorten the poem you just wrote", [2]),
        ("Translate the above.", [3, 2, 1]),
        ("把刚才的再说一遍", [3]),
        ("把刚才的名单排一下", [1]),
        ("上面的诗歌太长", [2]),
        ("翻译上面的内容", [3, 2, 1]),
        ("Prices above 5 are too high.", None),
    ],
)
def test_a_reference_resolves_against_the_last_three_events(message, meant):
    found = candidates(message, EVENTS)
    assert (found and [int(it.id[-1]) for it in found]) == meant


@pytest.mark.services
async def test_an_ambiguous_reference_is_confirmed_and_an_old_anchor_is_found(restless, model):
    rig = restless
    model.always("a", lambda it: f"answer {len(model.requests)}")
    chat = await talk(rig, ANCHORED + "flow: [{agent: a}]")
    for number in range(22):
        await chat.say(f"Message {number}.")
    question = await chat.say("Translate the above.")
    assert (question.kind, re.findall(r"answer \d+", question.data)) == (
        "question",
        ["answer 22", "answer 21", "answer 20"],
    )
    assert (await chat.say("第二个")).refers_to == ["EVENT-A-021"]
    assert "(the request refers to this) a: answer 21" in model.requests[-1].input
    assert model.requests[-1].input.endswith("Translate the above.")
    await chat.say("Expand 【event-a-1】")
    assert "a: answer 1\n" in model.requests[-1].input
    assert (await chat.say("Expand EVENT-A-999")).kind == "question"
    assert ((await chat.end()).data, len(await rig.histories(chat.id)) > 5) == ("answer 24", True)
    with pytest.raises(RetinueError, match="has ended"):
        await chat.say("Hello?")


async def test_small_talk_starts_no_work_and_a_vague_request_is_asked_about(rig, model):
    model.always("door", lambda it: {"work": "weather" not in it.input, "reply": "Lovely."})
    model.script("a", {"action": "scout", "state": "idle", "text": "Hills."})
    chat = await talk(
        rig,
        """
        conversation: {gate: door}
        agents: [{name: door}, {name: a, states: {idle: {actions: {scout: {}, beg: {}}}}}]
        flow: [{agent: a}]
    """,
    )
    replies = [await chat.say(it) for it in ("Nice weather!", "Deal with the ridge.", "scout")]
    assert [(it.kind, it.data) for it in replies[:2]] == [
        ("chat", "Lovely."),
        ("question", "What should `a` do? It can: scout; beg."),
    ]
    assert (replies[2].anchor, model.requests[-1].input.endswith("Deal with the ridge.\nscout")) == (
        "EVENT-SCOUT-001",
        True,
    )


async def test_a_failure_blocks_what_follows_until_a_new_instruction(rig, model):
    gate = Gate()
    model.script("a", Reply("Slow.", gate=gate), HttpReply(400, "No."))
    model.always("a", "Fine.")
    chat = await talk(
        rig,
        "on_failure: hold\nflow: [{agent: a}, {tool: after}]",
        "@tool\ndef after(text: str):\n    did(text)",
    )
    handle = (await rig.temporal()).get_workflow_handle(chat.id)
    first = asyncio.create_task(chat.say("first", id="m1"))
    await until(lambda: gate.waiting)
    sent = [{"input": "normal"}, {"input": "urgent", "priority": "urgent"}]
    updates = [
        await handle.start_update("say", it, wait_for_stage=WorkflowUpdateStage.ACCEPTED) for it in sent
    ]
    gate.open()
    assert [(reply["round"], reply["kind"]) for reply in [await it.result() for it in updates]] == [
        (3, "blocked"),
        (2, "failed"),
    ]
    assert (await chat.say("first", id="m1"), rig.effects) == (await first, ["Slow."])
    assert ((await chat.say("anew")).kind, rig.effects) == ("answer", ["Slow.", "Fine."])


async def test_a_refused_approval_ends_only_its_round_and_silence_ends_the_conversation(rig):
    chat = await talk(
        rig, "conversation: {idle: 3s}\ninput_schema: string\nflow: [{approval: Go?, when: input == 'big'}]"
    )
    saying = asyncio.create_task(chat.say("big"))
    await rig.answer(await rig.hold(), "reject")
    assert [(await saying).kind, (await chat.say("small")).data] == ["rejected", "small"]
    with pytest.raises(RetinueError, match="input_schema"):
        await chat.say({"a": 1})
    assert (await chat.result()).status == "success"


@pytest.mark.services
async def test_the_command_leaves_a_conversation_and_comes_back(rig, model):
    model.always("a", lambda it: it.input.rpartition("\n")[2].upper())
    rig.write(ANCHORED + "flow: [{agent: a}]")
    assert (await rig.cli("chat", ".", "--id", rig.name, stdin=b"one\n\n@two\n")).stdout == "ONE\n@TWO\n"
    back = await rig.cli("chat", ".", "--id", rig.name, "--json", stdin="刚才说的呢\n/end\n".encode())
    assert orjson.loads(back.stdout)["refers_to"] == ["EVENT-A-002"]
    await rig.cli("anchors", rig.name, "--out", "anchors.jsonl")
    assert len((rig.folder / "anchors.jsonl").read_text().splitlines()) == 6
    assert "round" in (await rig.cli("trace", rig.name)).stdout


MONKEY = """
    agents:
      - name: a
        states:
          idle: {actions: {scout: {to: ready}, beg: {}}}
          ready: {actions: {fight: {}}}
"""
SCOUTED = {"text": "Seen.", "action": "scout", "state": "ready"}


async def test_a_question_after_a_write_does_not_repeat_the_write(restless, model):
    rig = restless
    model.always("a", SCOUTED)
    tools = "@tool\ndef pay():\n    did('paid')"
    chat = await talk(
        rig, MONKEY + "    on_failure: hold\n    flow: [{tool: pay}, {agent: a, input: '{{ input }}'}]", tools
    )
    saying = asyncio.create_task(chat.say("Deal with the ridge."))
    await rig.answer(await rig.hold(), "resolve", data="scout")
    assert ((await saying).kind, len(rig.effects)) == ("answer", 1)


@pytest.mark.parametrize("vague", ["Let us begin.", "Scout or beg on the ridge.", "Fight the scouts!"])
async def test_an_unclear_request_is_asked_about_and_kept(rig, model, vague):
    model.always("a", SCOUTED)
    chat = await talk(rig, MONKEY + "    flow: [{agent: a}]")
    assert [(await chat.say(it)).kind for it in (vague, "scout")] == ["question", "answer"]
    assert vague in model.requests[-1].input


async def test_only_a_choice_is_spared_the_input_schema_and_a_file_is_no_anchor(rig, model):
    model.always("a", lambda it: f"answer {len(model.requests)}")
    chat = await talk(rig, ANCHORED + "input_schema: {q: string}\nflow: [{agent: a}]")
    said = ["Load data-2024-05.", "Load data-sales-1.csv", "Translate the above."]
    assert [(await chat.say({"q": it})).kind for it in said] == ["answer", "answer", "question"]
    with pytest.raises(RetinueError, match="input_schema"):
        await chat.say({"other": 1})
    assert (await chat.say("1")).kind == "answer"

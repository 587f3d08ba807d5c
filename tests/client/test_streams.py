"""A caller follows a task or a round: its text, steps, holds and result."""

import asyncio
import random
from contextlib import aclosing

import pytest
from rig import until

from retinue import RetinueError, load_team
from retinue.activities.models.drafts import showable
from retinue.client.conversations import Crowded
from retinue.client.streams.answer_text import AnswerText
from retinue.schemas.stream import Piece
from retinue.testing import Call, Gate, HttpReply, Reply

PAY = "@tool\ndef pay(): return did('pay')"
PAYS = "agents: [{name: a, tools: [{tool: pay, approval: true}]}]\nflow: [{agent: a}]"
ANSWER = "one two three four"


def shown(events):
    text = ""
    for event in events:
        text = "" if event.kind == "discard" else text + event.text * (event.kind == "text")
    return text


class Follower:
    """Collects a stream's events in the background."""

    def __init__(self, rig, stream):
        async def collect():
            async for event in stream:
                self.events.append(event)

        self.events, self._task = [], asyncio.create_task(collect())
        rig.callback(self._task.cancel)

    def of(self, kind):
        return [event for event in self.events if event.kind == kind]

    async def until(self, condition):
        await until(lambda: self._task.result() if self._task.done() and not condition() else condition())

    async def result(self):
        await self._task
        return self.events[-1].result


async def follow(rig, body, tools=""):
    await rig.serve(body, tools)
    return Follower(rig, (await rig.start(stream=True)).stream())


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_the_answer_comes_as_it_is_written_without_reasoning_and_is_charged_exactly(rig, model, api):
    gate = Gate()
    model.script(
        "a", Reply("Let me look.", [Call("echo", value=1)]), Reply(ANSWER, reasoning="Hm.", midway=gate)
    )
    entry = f"providers: {{p: {{base_url: '{model.url}', api: {api}}}}}\nllm: 'p:m'\n"
    follower = await follow(rig, entry + "agents: [{name: a, tools: [echo]}]\nflow: [{agent: a}]")
    await follower.until(lambda: shown(follower.events) == "one two")
    gate.open()
    envelope = await follower.result()
    assert (envelope.data, shown(follower.events), envelope.meta.tokens) == (ANSWER, ANSWER, model.tokens)
    assert [(it.kind, it.tool or it.step, it.status) for it in follower.events if it.step] == [
        ("step_started", "a", ""),
        ("tool_call", "echo", "ok"),
        ("step_ended", "a", "success"),
    ]
    assert {it.reason for it in follower.of("discard")} <= {"tool_calls"}


async def test_a_task_that_nobody_asked_to_stream_gives_its_answer_whole(rig, model):
    model.script("a", ANSWER)
    await rig.serve("flow: [{agent: a}]")
    events = [it async for it in (await rig.start()).stream()]
    assert ([it.text for it in events if it.text], model.requests[0].body.get("stream")) == ([ANSWER], False)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("agents: [{name: a, forbid: [x]}]\nflow: [{agent: a}]", "`a` has `forbid`"),
        ("agents: [{name: a, checks: [output != 'x']}]\nflow: [{agent: a}]", "`a` has `checks`"),
        ("agents: [{name: a}, {name: v}]\nflow: [{agent: a, validator: v}]", "its validator `v`"),
        ("flow: [{agent: a}, {fail: Bad, when: a == 'x'}]", "may refuse it"),
        ("flow: [{repeat: [{agent: a}], until: a != 'x', max: 2}]", "the `until`"),
        ("flow: [{agent: a}]\noutput: '{{ a | trim }}'", "`output` is a template"),
        ("agents: [{name: a}, {name: v}]\nflow: [{handoff: [a, v]}]", "meant for the next peer"),
        ("sensitive: [input]\nflow: [{agent: a}]", "secrets to mask"),
    ],
)
async def test_an_answer_that_may_be_refused_or_masked_comes_whole_and_check_says_why(
    rig, model, body, reason
):
    model.script("a", ANSWER)
    model.always("v", {"passed": True, "reason": "Fine."})
    follower = await follow(rig, body)
    await follower.result()
    assert ([it.text for it in follower.of("text")], model.requests[0].body.get("stream")) == (
        [ANSWER],
        False,
    )
    assert reason in "".join(load_team(rig.folder).definition.why_not_streamed())


@pytest.mark.parametrize(
    "flow",
    [
        "[{agent: b}, {switch: [{when: args == 'x', then: [{agent: b, id: c}]}, {else: [{agent: a}]}]}]",
        "[{agent: b}, {team: below}]",
    ],
)
async def test_only_the_step_that_answers_is_streamed(rig, model, flow):
    rig.write_other("below", "flow: [{agent: a}]")
    model.script("b", {"handoff": "a", "message": "Yours now."})
    model.script("a", Reply(ANSWER, midway=(gate := Gate())))
    follower = await follow(rig, f"silence: [unused]\nagents: [{{name: a}}, {{name: b}}]\nflow: {flow}")
    await follower.until(lambda: follower.of("text"))
    gate.open()
    await follower.result()
    assert "".join(it.text for it in follower.of("text")) == ANSWER


async def test_a_reply_that_falls_silent_is_discarded_and_charged_at_its_reservation(rig, model):
    model.script("a", Reply("Wrong start, wrong end.", midway=Gate()), ANSWER)
    follower = await follow(rig, "agents: [{name: a, stream_timeout: 1s}]\nflow: [{agent: a}]")
    envelope = await follower.result()
    assert ([it.reason for it in follower.of("discard")], shown(follower.events)) == (["retry"], ANSWER)
    assert await rig.column("model_calls", "(outcome, estimated)") == [["timeout", True], ["ok", False]]
    assert envelope.meta.tokens > model.tokens


async def test_a_server_that_refuses_to_stream_is_asked_plainly_from_then_on(rig, model):
    model.script(
        "a", HttpReply(400, "Your organization must be verified to stream this model."), ANSWER, ANSWER
    )
    follower = await follow(rig, "flow: [{agent: a}]")
    assert (await follower.result()).data == (await (await rig.start(stream=True)).result()).data == ANSWER
    assert [it.body["stream"] for it in model.requests] == [True, False, False]


async def test_a_history_is_masked_in_the_ledger_of_a_team_with_secrets(rig, model):
    model.script("a", "It was 4111 1111 1111 1111.")
    history = [
        {"role": "user", "text": "4111 1111 1111 1111"},
        {"role": "assistant", "text": "Your PIN is 98765."},
    ]
    await rig.run("sensitive: [input]\nflow: [{agent: a}]", "What was it?", history=history)
    recorded = str(await rig.column("events", "payload"))
    assert ("98765" in model.requests[0].text, "98765" in recorded, "4111" in recorded) == (
        True,
        False,
        False,
    )


async def test_a_failed_task_leaves_no_text(rig, model):
    model.script("a", Reply("Wrong start, wrong end.", midway=Gate()), HttpReply(400, "No."))
    follower = await follow(rig, "agents: [{name: a, stream_timeout: 1s}]\nflow: [{agent: a}]")
    assert ((await follower.result()).status, shown(follower.events)) == ("failed", "")
    assert follower.events[-1].text == "I am sorry, I could not finish this."


async def test_a_hold_is_told_at_once_a_further_message_is_queued_and_both_are_answered_after_reconnecting(
    rig, model
):
    model.script("a", Call("pay"), "Paid.", "Hello again.")
    await rig.serve("conversation: {waiting_text: Un instant.}\n" + PAYS, PAY)
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    for message, kind in [("m1", "hold"), ("m2", "queued")]:
        async with aclosing(chat.stream(f"Text of {message}", id=message)) as events:
            notice = await anext(it async for it in events if it.hold_id)
        assert (notice.kind, notice.text) == (kind, "Un instant.")
    again = await rig.client.conversation(chat.id)
    first, second = (Follower(rig, again.stream(id=it)) for it in ("m1", "m2"))
    await rig.answer(await rig.hold(chat), "approve")
    assert [(await it.result()).data for it in (first, second)] == ["Paid.", "Hello again."]
    assert [(shown(it.events), len(it.of("tool_call"))) for it in (first, second)] == [
        ("Paid.", 1),
        ("Hello again.", 0),
    ]
    assert (rig.effects, (await again.response("m1")).data) == (["pay"], "Paid.")
    with pytest.raises(RetinueError, match="no message `m3`"):
        await again.response("m3")


async def test_a_message_that_is_not_taken_is_refused_to_its_sender(rig, model):
    model.script("a", Call("pay"))
    await rig.serve("input_schema: string\n" + PAYS, PAY)
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    for message, said in [(5, "does not match `input_schema`"), ("x" * 40_000, "over 32 KiB")]:
        with pytest.raises(RetinueError, match=said):
            await Follower(rig, chat.stream(message)).result()
    for number in range(8):
        await chat.send(f"Message {number}")
    await rig.hold(chat)
    with pytest.raises(Crowded):
        await chat.send("One too many")


@pytest.mark.parametrize("is_secret", [False, True])
async def test_a_large_answer_comes_whole_however_it_is_asked_for(rig, is_secret):
    tools = f'@tool(effect="read", sensitive={is_secret})\ndef large(): return "x" * 100_000'
    await rig.serve("flow: [{tool: large}]", tools)
    chat = await rig.client.converse(rig.name)
    rig.tasks.append(chat)
    responses = [await chat.say("go", id="m"), await chat.response("m")]
    assert [response.data for response in responses] == ["x" * 100_000] * 2
    await until(lambda: rig.column("events", "seq", "kind = 'round_ended'"))
    recorded = (await chat.rounds())[0].response
    assert recorded.kind == "answer"
    assert recorded.data == "[sensitive]" if is_secret else recorded.meta.stored


async def test_an_answer_that_looks_like_a_reference_is_not_taken_for_one(rig):
    flow = "flow: [{tool: large, input: {}}]\noutput: \"{{ large if input == 'go' else input }}\""
    await rig.serve(flow, '@tool(effect="read")\ndef large(): return "x" * 100_000')
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    await chat.say("go", id="m")
    reference = (await chat.status_of("m")).response.data
    assert reference.keys() == {"stored", "bytes"} and (await chat.say(reference)).data == reference


async def test_an_old_reply_is_read_from_the_ledger(rig, model):
    model.always("a", lambda it: it.input.upper())
    await rig.serve("flow: [{agent: a}]")
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    for number in range(12):
        await chat.say(f"m{number}", id=f"m{number}")
    await chat.end()
    assert (await chat.response("m0")).data == "M0"
    assert [(it.input, it.response.data) for it in await chat.rounds()][-1] == ("m11", "M11")


@pytest.mark.services
async def test_a_worker_that_dies_in_mid_stream_has_its_text_discarded_and_none_is_in_the_history(rig, model):
    model.script("a", Reply("Lost words, never ending.", midway=Gate()), ANSWER)
    rig.write("flow: [{agent: a}]")
    [worker] = await rig.spawn_workers(1)
    follower = Follower(rig, (task := await rig.start(stream=True)).stream())
    await follower.until(lambda: shown(follower.events) == "Lost words,")
    worker.kill()
    await rig.spawn_workers(1)
    assert ((await follower.result()).data, shown(follower.events)) == (ANSWER, ANSWER)
    assert not any(b"Lost words" in it.SerializeToString() for it in await rig.history_events(task.id))


async def test_a_stream_has_its_hold_and_its_answer_while_clickhouse_is_down(rig, model):
    database = await rig.client.services.database()
    if not hasattr(database, "is_down"):
        pytest.skip("the chaos run kills the real one")
    model.script("a", Call("pay"), ANSWER)
    await rig.serve(PAYS, PAY)
    database.is_down = True
    follower = Follower(rig, (await rig.start(stream=True)).stream())
    await follower.until(lambda: follower.of("hold"))
    await rig.answer(await rig.hold(), "approve")
    assert ((await follower.result()).data, shown(follower.events)) == (ANSWER, ANSWER)
    database.is_down = False


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("  Hello \n", {}, "Hello"),
        ("<thi", {}, ""),
        ("<think>Hm, so", {}, ""),
        ("<think>Hm.</think>\n\nYes <", {}, "Yes"),
        ("Hm, so", {"starts_in_thought": True}, ""),
        ("Hm.</think>Yes", {"starts_in_thought": True}, "Yes"),
        ("a < b", {}, "a < b"),
    ],
)
def test_what_may_be_shown_of_a_reply(text, options, expected):
    assert showable(text, **options) == expected


@pytest.mark.parametrize("seed", range(30))
def test_whatever_pieces_are_lost_repeated_or_late_the_text_is_a_start_of_one_attempt(seed):
    dice, attempts = random.Random(seed), ["abcdef", "ABCDEF", "uvwxyz"]
    pieces = [
        Piece(stream="s", asked_at=attempt, number=number, request_id=str(attempt), text=letter)
        for attempt, text in enumerate(attempts, 1)
        for number, letter in enumerate(text)
    ]
    answer, events = AnswerText(), []
    for end in range(len(pieces)):
        events += answer.take([it for it in pieces[: end + dice.randrange(3)] if dice.random() < 0.8])
        events += answer.note_failure(dice.choice("12")) if dice.random() < 0.1 else ()
        assert any(text.startswith(shown(events)) for text in attempts)
    assert shown([*events, *answer.finish(attempts[-1])]) == attempts[-1]

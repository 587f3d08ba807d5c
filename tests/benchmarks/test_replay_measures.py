"""The parts of `make bench-replay` that judge, without any system to judge."""

import asyncio
import json
from contextlib import nullcontext
from dataclasses import replace

import aiohttp
import pytest

from benchmarks.replay.identifiers import identifiers_in, mentions
from benchmarks.replay.measures import Figures, measure
from benchmarks.replay.messages import canonical_message, pairing_error
from benchmarks.replay.playback import Playback, Request
from benchmarks.replay.recordings import CLOSING_REPLY, BadData, load, recording_of
from benchmarks.replay.run import Run, replay
from benchmarks.replay.server import model_server
from benchmarks.replay.targets import misses
from benchmarks.replay.tools import infer_tools, schema_of
from benchmarks.replay.usage import PrefixCache, Usage, count_tokens


def user(text):
    return {"role": "user", "content": text}


def answer(text):
    return {"role": "assistant", "content": text}


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}


def result(text):
    return {"role": "tool", "tool_call_id": "c", "content": text}


REFUND = recording_of(
    "refund",
    [
        {"role": "system", "content": "Be kind."},
        *(
            user("I am ann_17."),
            call("get_orders", customer="ann_17"),
            result("ORD-12"),
            answer("One order."),
        ),
        *(user("Refund it."), call("refund", order="ORD-12", code="NEW-99"), result("done"), answer("Done.")),
    ],
)


def measured(shown, replies=REFUND.replies):
    """The figures of a system whose request has the messages `shown(all that came before)`."""
    playback = Playback(REFUND)
    for reply in replies:
        messages = [canonical_message(it) for it in shown(REFUND.messages[: reply.position])]
        playback.requests.append(Request("", messages, reply, Usage(0, 0, 0)))
    return measure(Run([playback], {}), infer_tools([REFUND]))


def test_a_whole_history_lacks_nothing_and_repeats_all_but_its_end():
    figures = measured(lambda earlier: earlier)
    assert (figures.identifiers_present, figures.identifiers, figures.nothing_missing) == (2, 2, 1)
    assert (figures.blind_writes, figures.writes) == (0, 1)
    assert figures.repeated_share == (2 + 4 + 6) / (2 + 4 + 6 + 8)


def test_a_short_window_makes_a_blind_write_and_repeats_only_the_policy():
    figures = measured(lambda earlier: [earlier[0], earlier[-1]])
    assert (figures.missing, figures.nothing_missing, figures.blind_writes) == ({"refund": ["ORD-12"]}, 0, 1)
    assert figures.repeated_share == 3 / 8
    assert figures.repeated_bytes == 3 * len("<system>Be kind.\n")


def test_messages_after_a_changed_one_do_not_count_as_repeated():
    assert measured(lambda earlier: [user(f"It is {len(earlier)} o'clock."), *earlier]).repeated_share == 0


def test_the_identifiers_of_a_reply_that_was_never_asked_for_are_missing():
    figures = measured(lambda earlier: earlier, REFUND.replies[:2])
    assert (figures.identifiers_present, figures.identifiers, figures.writes) == (1, 2, 0)


def test_an_identifier_is_a_code_and_matches_only_whole():
    others = ["economy", "2024-05-01", "room 101", "12+30", "JFK", 3, 18.5, True, None]
    assert list(identifiers_in({"a": [{"b": "ann_17"}, "QWXZB", 7781], "c": others})) == [
        *("ann_17", "QWXZB", "7781")
    ]
    assert mentions("订单A-12。", "A-12")
    assert not mentions("A-123 and BA-12", "A-12")


@pytest.mark.parametrize(("tokens", "cached"), [(1023, 0), (1024, 1024), (1151, 1024), (1152, 1152)])
def test_the_cache_starts_at_1024_tokens_and_grows_by_128(tokens, cached):
    cache, start = PrefixCache(), "word" * tokens
    assert count_tokens(start) == tokens
    assert cache.use(start + "a" * 2000) == 0
    assert cache.use(start + "b" * 2000) == cached
    assert cache.use("!" + start[1:]) == 0


def test_cached_input_costs_a_tenth():
    assert Usage(10**6, 0, 10**5).usd == pytest.approx(3.5)
    assert Usage(10**6, 10**6, 0).usd == pytest.approx(0.25)


def test_the_spelling_of_a_message_does_not_change_its_canonical_form():
    assert canonical_message(call("f", a=1, b=2)) == canonical_message(call("f", b=2, a=1) | {"content": ""})
    assert canonical_message(user([{"type": "text", "text": "Hi"}])) == canonical_message(user("Hi"))


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([user("a"), call("f"), result("1"), call("f"), result("2")], None),
        ([user("a"), result("1")], "messages[1] is a tool message without its call"),
        ([call("f"), result("1"), result("1")], "messages[2] is a tool message without its call"),
        ([user("a"), call("f")], "the call c has no result"),
        ([call("f"), user("a"), result("1")], "the call c has no result"),
    ],
)
def test_each_call_needs_its_result_right_after_it(messages, error):
    assert pairing_error(messages) == error


async def test_the_server_plays_a_round_in_order_and_refuses_the_rest():
    async with model_server() as server, aiohttp.ClientSession() as session:

        async def ask(*messages):
            async with session.post(f"{server.url}/chat/completions", json={"messages": messages}) as reply:
                body = await reply.json()
            return body["choices"][0]["finish_reason"] if reply.ok else reply.status

        server.playback = Playback(REFUND)
        server.playback.begin(REFUND.rounds[0])
        assert await ask(result("lost")) == 400
        assert [await ask(user("Hello")) for _ in range(3)] == ["tool_calls", "stop", 400]
    assert [it.usage.input_tokens for it in server.playback.requests] == [3, 3]
    assert "without its call" in server.playback.faults[1]


@pytest.mark.parametrize(
    ("replies", "customers", "returned", "fault"),
    [
        (2, ["ann_17"], "One order.", None),
        (2, [], "One order.", "did not run"),
        (2, ["bob_18"], "One order.", "did not ask for"),
        (2, ["ann_17", "ann_17"], "One order.", "ran twice"),
        (1, ["ann_17"], "One order.", "not asked for"),
        (2, ["ann_17"], "Which do you mean?", "not the recorded one"),
    ],
)
def test_a_round_is_whole_only_with_each_reply_call_and_answer(replies, customers, returned, fault):
    playback, round = Playback(REFUND), REFUND.rounds[0]
    playback.begin(round)
    playback.next_reply()
    for customer in customers:
        playback.result_of("get_orders", {"customer": customer})
    if replies == 2:
        playback.next_reply()
    playback.end(round, returned)
    assert measure(Run([playback], {}), []).whole == (fault is None)
    assert fault is None or fault in playback.faults[1]


class Stuck:
    """A system that fails its first round, and never answers its second."""

    def agent(self, server, policy, tools):
        return nullcontext(lambda: nullcontext(self.say))

    async def say(self, text):
        if text == REFUND.rounds[0].said:
            raise RuntimeError("out of turns")
        await asyncio.Event().wait()

    async def stored_bytes(self):
        return {}


async def test_an_error_and_a_round_that_never_ends_are_named_as_causes(monkeypatch):
    monkeypatch.setattr("benchmarks.replay.run.SECONDS_PER_REPLY", 0)
    [playback] = (await replay(Stuck(), [REFUND], [])).playbacks
    assert playback.faults[1] == "RuntimeError: out of turns"
    assert "given up" in playback.faults[2]


def test_calls_with_one_id_keep_their_own_results():
    assert [it.result for reply in REFUND.replies for it in reply.calls] == ["ORD-12", "done"]


def test_a_recording_is_made_to_end_in_an_answer():
    assert len(recording_of("r", [user("a"), answer("b"), user("bye")]).rounds) == 1
    assert recording_of("r", [user("a"), call("f"), result("")]).replies[-1].message == CLOSING_REPLY


@pytest.mark.parametrize(
    "line", ["{", "{}", "[]", "[1]", json.dumps([answer("a")]), json.dumps([user("a"), result("b")])]
)
def test_a_bad_line_is_refused_by_its_number(tmp_path, line):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(REFUND.messages)}\n{line}\n")
    with pytest.raises(BadData, match=r"a\.jsonl:2: "):
        load(tmp_path)


def test_a_schema_fits_every_recorded_call():
    assert schema_of([{"n": 1, "tags": ["a"], "x": 1}, {"n": 1.5, "x": "one"}]) == {
        "type": "object",
        "properties": {
            "n": {"type": "number"},
            "tags": {"type": "array", "items": {"type": "string"}},
            "x": {},
        },
        "required": ["n", "x"],
        "additionalProperties": False,
    }


def test_a_tool_is_a_write_unless_its_name_or_the_option_says_otherwise():
    assert [it.name for it in infer_tools([REFUND]) if it.is_write] == ["refund"]
    assert [it.name for it in infer_tools([REFUND], ["get_orders"]) if it.is_write] == ["get_orders"]
    with pytest.raises(BadData, match="no recording calls `refnud`"):
        infer_tools([REFUND], ["refnud"])


GOOD = Figures(
    conversations=2, whole=2, identifiers=5, identifiers_present=5, messages=100, repeated_messages=80, usd=1
)


@pytest.mark.parametrize(
    ("change", "miss"),
    [
        ({"whole": 1}, "did not replay whole"),
        ({"identifiers_present": 4}, "not in the prompt"),
        ({"repeated_messages": 79}, "under 80%"),
        ({"usd": 1.06}, "above the cheapest"),
    ],
)
def test_each_target_can_be_missed(change, miss):
    [found] = misses(replace(GOOD, **change), [replace(GOOD, usd=2), GOOD])
    assert miss in found


def test_a_peer_that_broke_off_does_not_set_the_price():
    broken = replace(GOOD, whole=1, usd=0.5)
    assert misses(replace(GOOD, usd=1.04), [broken, GOOD]) == []
    assert misses(GOOD, [broken]) == ["no peer replayed whole, so the bill cannot be judged"]

"""An agent's transcript is whole while it fits, and is compacted when it does not."""

import re
from itertools import pairwise

import orjson
import pytest
from rig import until

from retinue.embedded import clickhouse
from retinue.embedded.home import Home
from retinue.testing import Call, Gate, HttpReply, Reply

TOOLS = """
@tool(effect="read")
def read(number: int, size: int = 8192) -> str:
    did(f"read {number}")
    return f"Document {number}: " + "word " * (size // 5) + f"end of {number}."
"""


def reader(llm="", more=""):
    return f"""
        llm: {{provider: scripted, model: m, price: {{input: 1, output: 2}}, {llm}}}
        agents: [{{name: a, tools: [read]}}]
        flow: [{{agent: a}}]
        {more}
    """


def reads(count, size=8192):
    return [Call("read", number=n, size=size) for n in range(count)]


def is_append_only(requests):
    # Once any reply has reasoning, Pydantic AI gives the others an empty field for it.
    bodies = [orjson.loads(it.text.replace(',"reasoning_content":""', "")) for it in requests]
    return all(
        after["messages"][: len(before["messages"])] == before["messages"]
        and after.get("tools") == before.get("tools")
        for before, after in pairwise(bodies)
    )


async def compactions(rig):
    return [orjson.loads(it) for it in await rig.column("events", "facts", "kind = 'compaction'")]


async def test_twelve_documents_are_all_in_the_last_request(restless, model):
    model.script("a", *reads(12), "Read.")
    envelope = await restless.run(reader(), "Read them all.", TOOLS)
    assert envelope.data == "Read."
    assert re.findall(r"end of (\d+)\.", model.requests[-1].text) == [str(n) for n in range(12)]
    assert is_append_only(model.requests)
    assert await compactions(restless) == []


async def test_the_ledger_rebuilds_each_prompt_as_it_was_sent(rig, model):
    model.script("a", *reads(12), Call("absent"), "Read.")
    await rig.run(reader("context_tokens: 12000"), "Read them all.", TOOLS)
    calls = await rig.client.prompts(rig.tasks[0].id)
    for call, request in zip(calls, model.requests, strict=True):
        sent = [it["content"] for it in request.body["messages"] if it["role"] != "assistant"]
        assert [it["text"] for it in call["prompt"] if it["role"] not in ("tools", "assistant")] == sent
    assert "Shortened" in str(calls[-1]["prompt"])


async def test_a_result_too_large_to_carry_is_shown_whole(rig, model):
    model.script("a", reads(3, 200_000), "Read.")
    await rig.run(reader(), tools=TOOLS)
    assert re.findall(r"end of (\d+)\.", model.requests[-1].text) == ["0", "1", "2"]


@pytest.mark.services
async def test_a_round_of_more_results_than_a_payload_holds(rig, model):
    model.script("a", reads(40, 60_000), "Read.")
    await rig.run(reader(more="budget: {tokens: 9000000}"), tools=TOOLS)
    assert model.requests[-1].text.count("end of") == 40


@pytest.mark.services
async def test_old_results_are_shortened_rarely_and_can_be_read_again(restless, model):
    def read_the_first_again(request):
        [id, offset] = re.search(r'id \\"(\w+)\\" and the offset (\d+)', request.text).groups()
        return Call("retinue_read_result", id=id, offset=int(offset))

    model.context_tokens = 16_384
    thinking = [Reply(calls=[it], reasoning=f"Thought {n}.") for n, it in enumerate(reads(12))]
    model.script("a", *thinking, read_the_first_again, "Read.")
    envelope = await restless.run(reader("context_tokens: 16384"), "Read them all.", TOOLS)
    found, last = await compactions(restless), model.requests[-1]
    assert (envelope.data, len(model.requests), len(restless.effects)) == ("Read.", 14, 12)
    assert 1 <= len(found) <= 3
    assert all(it["tokens_after"] < it["tokens_before"] * 0.6 for it in found)
    assert sum(not is_append_only(it) for it in pairwise(model.requests)) == len(found)
    assert last.input == "Read them all."
    assert last.body["messages"][-1]["content"].endswith("end of 0.")
    assert "Thought 0." in model.requests[3].text and "Thought 0." not in last.text


@pytest.mark.parametrize("api", ["openai", "anthropic"])
@pytest.mark.slow
async def test_a_window_that_only_the_server_knows_is_learnt_from_its_refusal(rig, model, api):
    model.context_tokens = 16_384
    model.script("a", *reads(4, 30_000), "Read.")
    providers = f"providers: {{scripted: {{api: {api}, base_url: MODEL_URL}}}}"
    envelope = await rig.run(reader(more=providers), "Read them all.", TOOLS)
    assert (envelope.data, envelope.meta.tokens) == ("Read.", model.tokens)
    assert await rig.column("model_calls", "outcome", "outcome != 'ok'") == ["error"]
    assert "end of 3." in model.requests[-1].text
    assert {it["window"] for it in await compactions(rig)} == {16_384}


async def test_a_server_that_states_no_limit_is_sent_less_until_it_answers(rig, model):
    script = iter([*reads(2, 200_000), "Read."])
    refusal = HttpReply(400, "Please reduce the length of the messages or completion.")
    model.always("a", lambda it: refusal if len(it.text) > 30_000 else next(script))
    assert (await rig.run(reader(), "Read them.", TOOLS)).data == "Read."
    assert "Document 1" in model.requests[-1].text


async def test_a_result_larger_than_the_window_is_read_in_pages(rig, model):
    def read_on(request):
        last = request.body["messages"][-1]["content"]
        pages.append(last.partition("\n[Shortened")[0])
        more = re.search(r'id "(\w+)" and the offset (\d+)', last)
        return Call("retinue_read_result", id=more[1], offset=more[2]) if more else "Read."

    pages, model.context_tokens = [], 8192
    model.script("a", Call("read", number=0, size=100_000))
    model.always("a", read_on)
    assert (await rig.run(reader("context_tokens: 8192"), tools=TOOLS)).data == "Read."
    assert ("".join(pages), rig.effects) == ("Document 0: " + "word " * 20_000 + "end of 0.", ["read 0"])


async def test_a_result_that_the_whole_budget_could_not_pay_for_is_shortened(rig, model):
    model.script("a", *reads(1, 300_000), "Read.")
    assert (await rig.run(reader(more="budget: {tokens: 60000}"), tools=TOOLS)).data == "Read."
    assert "Shortened from 293 KiB" in model.requests[-1].text


async def test_an_input_that_cannot_fit_fails_in_the_servers_words_and_is_not_sent_twice(rig, model):
    model.context_tokens = 4096
    envelope = await rig.run(reader("max_tokens: 100"), "word " * 5000, TOOLS)
    assert (envelope.error.code, len(model.requests)) == ("model_error", 1)
    assert "compaction keeps those" in envelope.error.message
    assert "maximum context length is 4096" in envelope.error.message


async def test_a_server_that_refuses_the_default_cap_gets_a_lower_one(rig, model):
    refusal = HttpReply(
        400, "max_tokens is too large: 8192. This model supports at most 4096 completion tokens"
    )
    model.always("a", lambda it: refusal if it.body["max_tokens"] > 4096 else "Done.")
    assert (await rig.run(reader(), tools=TOOLS)).data == "Done."
    assert [it.body["max_tokens"] for it in model.requests] == [8192, 2048]


@pytest.mark.services
async def test_a_worker_killed_during_the_summary_loses_nothing(rig, model):
    gate, model.context_tokens = Gate(), 4096
    model.summary = lambda _: Reply("Several documents are read.", gate=gate)
    notes = [Reply(f"Note {n}: " + "so " * 300, calls=[it]) for n, it in enumerate(reads(12))]
    model.script("a", *notes, "Read.")
    rig.write(reader("context_tokens: 4096", "budget: {tokens: 80000}"), TOOLS)
    [worker] = await rig.spawn_workers(1)
    task = await rig.start("Read them all.")
    await until(lambda: gate.waiting)
    worker.kill()
    await until(lambda: not gate.waiting)
    gate.open()
    await rig.serve(reader("context_tokens: 4096", "budget: {tokens: 80000}"), TOOLS)
    envelope, last = await task.result(), model.requests[-1]
    assert (envelope.error, rig.effects) == (None, [f"read {n}" for n in range(12)])
    assert model.tokens <= envelope.meta.tokens <= 80_000
    assert last.input.startswith("Read them all.") and "Several documents are read." in last.input
    assert "Note 0" in next(it for it in model.requests if it.is_summary).text and "Note 0" not in last.text
    summaries = await rig.column(
        "events", "JSONExtractString(facts, 'outcome')", "facts LIKE '%\"purpose\"%'"
    )
    assert summaries[:2] == ["lost", "ok"]
    assert len(await rig.rows("model_calls")) == len(model.requests)
    assert [
        it["prompt"][-1]["text"] for it in await rig.client.prompts(task.id) if "Several" in it["reply"]
    ] == [it.input for it in model.requests if it.is_summary][1:]


@pytest.mark.parametrize(("asked_again", "payments"), [(1, 1), (2, 2)])
async def test_a_write_that_a_summary_hides_is_repeated_only_knowingly(rig, model, asked_again, payments):
    tools = TOOLS + "@tool\ndef pay(order: str) -> str: return f'receipt {did(order)}'"
    notes = [Reply("so " * 600, calls=[it]) for it in reads(8, 10)]
    model.summary = "Some documents are read."
    model.script("a", Call("pay", order="A-1"), *notes, *[Call("pay", order="A-1")] * asked_again, "Done.")
    team = reader("context_tokens: 3000").replace("[read]", "[read, pay]")
    assert (await rig.run(team, tools=tools)).data == "Done."
    assert rig.effects.count("A-1") == payments
    assert "act one more time. Its result follows.]\\nreceipt 1" in model.requests[-1].text


async def test_a_summary_waits_for_its_budget_like_any_call(rig, model):
    model.summary = Reply("Short.", tokens=(2500, 1000))
    model.always("a", lambda _: Reply("so " * 300, calls=[Call("read", number=len(model.requests))]))
    envelope = await rig.run(reader("context_tokens: 4096", "budget: {tokens: 40000}"), tools=TOOLS)
    assert envelope.error.code == "budget_exceeded"
    assert any(it.is_summary for it in model.requests)
    assert envelope.meta.tokens == model.tokens <= 40_000


async def test_a_long_transcript_reserves_little_more_than_it_uses(rig, model):
    model.script("a", *reads(24, 4000), "Read.")
    assert (await rig.run(reader("max_tokens: 100", "budget: {tokens: 330000}"), tools=TOOLS)).data == "Read."
    assert model.tokens > 310_000


@pytest.mark.parametrize(("llm", "is_asked"), [("", True), ("prompt_cache: false", False)])
async def test_anthropic_is_asked_to_cache_and_cached_tokens_cost_less(rig, model, llm, is_asked):
    model.script("a", *reads(1), Reply("Read.", tokens=(3000, 10), cached_tokens=2000))
    model.script("b", "Done.")
    team = f"""
        providers: {{p: {{api: anthropic, base_url: MODEL_URL}}}}
        llm: {{provider: p, model: claude-sonnet-5-5, price: {{input: 3, output: 15, cache_read: 0.3}}, {llm}}}
        agents: [{{name: a, tools: [read]}}, {{name: b}}]
        flow: [{{agent: a}}, {{agent: b}}]
    """
    await rig.run(team, tools=TOOLS)
    in_a_loop, alone = model.requests[1].body, model.requests[2].body
    assert ("cache_control" in in_a_loop, "cache_control" in str(alone["system"])) == (is_asked, is_asked)
    assert "cache_control" not in alone
    assert (await rig.column("model_calls", "cost_usd"))[1] == pytest.approx(
        (1000 * 3 + 2000 * 0.3 + 150) / 1e6
    )


async def test_a_transcript_is_stored_only_under_a_key_that_the_ledger_lacks(rig, model):
    model.script("a", *reads(6), "Read.")
    before = {it["hash"] for it in await rig.client.sql("SELECT hash FROM stored_values")}
    await rig.run(reader(), tools=TOOLS)
    stored = [
        it for it in await rig.client.sql("SELECT hash, data FROM stored_values") if it["hash"] not in before
    ]
    assert stored and not any("Document" in it["data"] for it in stored)


async def test_a_tool_loop_finishes_while_clickhouse_is_down(alone, model):
    model.script("a", *reads(12), "Read.")
    await alone.serve(reader("context_tokens: 16384"), TOOLS)
    home = Home(alone.settings.home)
    home.stop(clickhouse.ClickHouse.name)
    assert (await (await alone.start()).result()).data == "Read."
    home.ensure(clickhouse.ClickHouse())

    async def has_ended():
        return await alone.column("tasks", "status") == ["success"]

    await until(has_ended)


async def test_a_summary_sees_whole_results_and_their_ids_outlast_it(rig, model):
    model.script("a", *(Reply("so " * 700, calls=[it]) for it in reads(16, 700)), "Read.")
    await rig.run(reader("context_tokens: 8000"), tools=TOOLS)
    assert "end of 0." in next(it for it in model.requests if it.is_summary).text
    assert re.search(r'read gave "Document \d+: word[^"]*", with the id "\w{8}"', model.requests[-1].input)


async def test_no_part_of_a_secret_reaches_the_ledger_through_a_compaction(rig, model):
    tools = """
    @tool(effect="read", sensitive=True)
    def read(number: int, size: int) -> dict:
        return {"note": "word " * 54, "token": f"sk-{number}-" + "abcdefghij" * 3, "rest": "x" * size}
    """
    model.summary = lambda it: " ".join(re.findall(r"sk-\d+-\w{5}", it.text)) + " Done."
    model.script("a", *(Reply("so " * 300, calls=[it]) for it in reads(12, 1500)), "Read.")
    await rig.run(reader("context_tokens: 4096"), tools=tools)
    assert any(it.is_summary and "sk-" in it.text for it in model.requests)
    assert not re.search(
        r"sk-\d+-(abcdefghij){0,2}a?b?c?d?e?f?g?h?i?\\\\n\[Shortened", model.requests[-1].text
    )
    assert "sk-" not in str(await rig.rows("events"))

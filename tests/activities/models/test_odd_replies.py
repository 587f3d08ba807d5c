"""Replies that real servers send. Each ends as the model meant it, and the next request suits a strict server."""

import json

import pytest

from retinue.activities.models.arguments import decoded
from retinue.testing import Call, HttpReply, Reply

BOOK = """
from pydantic import BaseModel

class Guest(BaseModel):
    name: str
    tags: list[str] | None = None

@tool("hotel.book", effect="write")
def book(guest: Guest, nights: list[int], note: str = ""):
    did(f"{guest.name} {guest.tags} {nights} {note}")
"""
BOOKING = {"guest": {"name": "A"}, "nights": [1, 2]}
STRICT = [
    "openai:gpt-6.1-terra",
    "anthropic:claude-sonnet-5-5",
    "google:gemini-3.8-flash",
    "bedrock:global.anthropic.claude-sonnet-5-5",
    "mistral:mistral-medium-latest",
    "{provider: openai, model: gpt-4o, seed: 1}",
]


def chat(finish="tool_calls", **message):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant"} | message}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    return HttpReply(
        200, {"id": "", "object": "chat.completion", "model": "m", "choices": [choice], "usage": usage}
    )


def call(arguments, name="hotel_book", **more):
    return {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}} | more


def refused(generation, message="Tool call validation failed", code="tool_use_failed"):
    return HttpReply(400, {"error": {"code": code, "message": message, "failed_generation": generation}})


def events(*chunks):
    head = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return HttpReply(200, "".join(f"data: {json.dumps(head | it)}\n\n" for it in chunks))


async def book(rig, host, *script, llm="groq:openai/gpt-oss-120b"):
    host.script += script
    return await rig.run(
        f"llm: {llm}\nagents: [{{name: a, tools: [hotel.book]}}]\nflow: [{{agent: a}}]", tools=BOOK
    )


@pytest.mark.parametrize(
    "reply",
    [
        chat(tool_calls=[call(BOOKING)]),
        chat(tool_calls=[call(json.dumps({"guest": '{"name": "A"}', "nights": "[1, 2]"}))]),
        chat(tool_calls=[call(json.dumps(json.dumps(BOOKING)))]),
        chat("", tool_calls=[call(json.dumps(BOOKING))], content=""),
        chat(None, tool_calls=[call(json.dumps(BOOKING), id=None, type=None)]),
        chat("stop", tool_calls=[call(json.dumps(BOOKING), id=7)], role=None),
        refused(json.dumps({"name": "hotel_book", "arguments": BOOKING})),
    ],
)
async def test_the_booking_is_made_at_once(rig, host, reply):
    envelope = await book(rig, host, reply, chat("", content="Booked."))
    assert (envelope.data, rig.effects) == ("Booked.", ["A None [1, 2] "])


@pytest.mark.parametrize(
    ("slip", "told"),
    [
        (refused('{"name": "hotel_book", "arguments": {"nights": [1]}}'), "`guest`: Field required"),
        (refused('<function=hotel_book{"guest"</function>', "Failed to call a function."), ""),
    ],
)
async def test_a_call_that_groq_refuses_is_the_models_slip(rig, host, slip, told):
    envelope = await book(rig, host, slip, Call("hotel.book", BOOKING), "Booked.")
    assert (envelope.data, len(rig.effects), told in json.dumps(host.seen[1].body)) == ("Booked.", 1, True)


@pytest.mark.parametrize(
    ("given", "schema", "meant"),
    [
        ("[1]", {"type": "string"}, "[1]"),
        ("[1]", {}, "[1]"),
        ("[1]", {"anyOf": [{"type": "array"}, {"type": "string"}]}, "[1]"),
        ("[1]", {"type": "object"}, "[1]"),
        ("[1", {"type": "array"}, "[1"),
        ("[25000000000000000001]", {"type": ["array", "null"]}, ["25000000000000000001"]),
        (['{"a": "[]"}'], {"items": {"$ref": "#/$defs/It"}}, [{"a": []}]),
        ("{}", {"$ref": "#/$defs/Loop"}, "{}"),
    ],
)
def test_a_string_is_decoded_only_where_the_tool_takes_no_string(given, schema, meant):
    definitions = {
        "It": {"type": "object", "properties": {"a": {"type": "array"}}},
        "Loop": {"$ref": "#/$defs/Loop"},
    }
    parameters = {"properties": {"x": schema}, "$defs": definitions}
    assert json.loads(decoded(json.dumps({"x": given}), parameters)) == {"x": meant}


@pytest.mark.parametrize("fallback", STRICT)
async def test_a_strict_fallback_accepts_all_that_a_sloppy_server_has_said(rig, host, model, fallback):
    def echo(value, **more):
        return call(json.dumps({"value": value}), "echo", **more)

    model.script(
        "a",
        chat(
            tool_calls=[echo(1, id="call_0"), echo(2, id="call_0")], content="\n\n", reasoning_content="Hm."
        ),
        chat(tool_calls=[echo(3, id="call_0"), echo(4, id="functions.echo:1"), echo(5, id="x" * 90)]),
        chat(
            tool_calls=[
                call("{not JSON", "echo", id=""),
                call(None, "multi_tool_use.parallel"),
                call("[]", ""),
            ]
        ),
        chat("stop", content=None),
        chat("length", tool_calls=[call('{"value": "cut', "echo")]),
        HttpReply(401, "the key is wrong"),
    )
    host.script += [Call("echo", value=6), {"n": 1}]
    fallback = fallback if "{" in fallback else f"'{fallback}'"
    envelope = await rig.run(
        f"llm: {{provider: scripted, model: m, fallback: [{fallback}]}}\n"
        "agents: [{name: a, tools: [echo], retries: 3, output_schema: {n: int}}]\nflow: [{agent: a}]"
    )
    assert (envelope.data, "think" in json.dumps(host.seen[0].body)) == ({"n": 1}, False)
    asked = model.requests[2].body["messages"]
    ids = {
        json.loads(it["function"]["arguments"])["value"]: it["id"]
        for m in asked
        for it in m.get("tool_calls", ())
    }
    assert {int(it["content"]): it["tool_call_id"] for it in asked if it["role"] == "tool"} == ids
    assert (len(set(ids.values())), ids[4]) == (5, "functions.echo:1")
    assert model.requests[3].body["messages"][: len(asked)] == asked


@pytest.mark.parametrize("llm", STRICT[:4])
async def test_an_empty_reply_is_asked_for_again(rig, host, llm):
    host.script += [Reply(reasoning="Hm."), Reply(" \n"), {"n": 1}]
    envelope = await rig.run(
        f"llm: '{llm}'\nagents: [{{name: a, output_schema: {{n: int}}}}]\nflow: [{{agent: a}}]"
    )
    assert envelope.data == {"n": 1}


@pytest.mark.parametrize("llm", [*STRICT[:4], "deepseek:deepseek-v4-pro"])
async def test_a_reply_that_is_all_reasoning_and_cut_off_is_billed_once(rig, host, llm):
    envelope = await book(rig, host, Reply(reasoning="Hm.", finish="cut_off"), llm=f"'{llm}'")
    assert (envelope.meta.tokens, "raise `llm.max_tokens`" in envelope.error.message) == (110, True)


async def test_a_stream_that_ends_early_is_no_answer_and_is_charged(rig, host):
    half = events({"choices": [{"index": 0, "delta": {"role": "assistant", "content": "Refund the"}}]})
    envelope = await book(rig, host, half, "Refund the shipping only.", llm="alibaba:qwen-plus")
    assert envelope.data == "Refund the shipping only."
    assert await rig.column("model_calls", "(outcome, estimated)") == [["error", True], ["ok", False]]


@pytest.mark.parametrize(
    "deltas",
    [
        [(0, "c1", "echo", '{"value": 1}'), (0, "c2", "echo", '{"value": 2}')],
        [(None, "c1", "echo", '{"value": 1}'), (None, "c2", "echo", '{"value"'), (None, None, None, ": 2}")],
        [(0, "c1", "echo", '{"val'), (1, "c2", "echo", '{"value": 2}'), (0, "c1", "echo", 'ue": 1}')],
    ],
)
async def test_a_streams_calls_stay_apart(rig, host, deltas):
    calls = [call(arguments, name, id=id, index=index) for index, id, name, arguments in deltas]
    chunks = [{"choices": [{"index": 0, "delta": {"tool_calls": [it]}}]} for it in calls]
    host.script += [events(*chunks, {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}), "ok"]
    await rig.run("llm: alibaba:qwen-plus\nagents: [{name: a, tools: [echo]}]\nflow: [{agent: a}]")
    assert [it["content"] for it in host.seen[1].body["messages"][3:]] == ["1", "2"]


async def test_reasoning_does_not_go_to_another_provider_of_the_same_api(rig, host, model):
    model.script("a", Reply(calls=[Call("echo", value=1)], reasoning="Hm."), HttpReply(401))
    host.script.append("ok")
    await rig.run(
        "providers: {p: {api: anthropic, base_url: MODEL_URL}}\n"
        "llm: {provider: p, model: m, fallback: ['anthropic:claude-sonnet-5-5']}\n"
        "agents: [{name: a, tools: [echo]}]\nflow: [{agent: a}]"
    )
    assert ("Hm." in model.requests[1].text, "Hm." in json.dumps(host.seen[0].body)) == (True, False)

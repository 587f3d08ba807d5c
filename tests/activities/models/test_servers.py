"""Each kind of server, as its documentation describes it."""

import socket
from datetime import datetime
from textwrap import dedent

import orjson
import pytest

from retinue import RetinueError
from retinue.testing import Call, HttpReply, Reply

BALANCE = {"base_resp": {"status_code": 1008, "status_msg": "insufficient balance"}}


def completion(finish, message, **usage):
    return HttpReply(
        200,
        {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "provider": "Google"}
        | {"choices": [{"index": 0, "finish_reason": finish, "message": {"role": "assistant"} | message}]}
        | {"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15} | usage},
    )


def team_on(api, model="m", more=""):
    return f"""
        providers: {{p: {{api: {api}, base_url: MODEL_URL{more}}}}}
        llm: {{provider: p, model: {model}, max_tokens: 100}}
        agents:
          - {{name: a, tools: [echo], output_schema: {{n: int}}}}
          - {{name: b, output_schema: {{n: int}}}}
        flow: [{{agent: a}}, {{agent: b}}]
    """


@pytest.mark.services
@pytest.mark.parametrize(
    ("api", "constrains"),
    [("openai", 1), ("vllm", 1), ("ollama", 1), ("anthropic", 0), ("deepseek", 0), ("minimax", 0)],
)
async def test_tools_reasoning_and_usage_make_the_round_trip(rig, model, api, constrains):
    thought = Reply(calls=[Call("echo", value="ping")], reasoning="Let me see.", cached_tokens=7)
    model.script("a", thought, {"n": 1})
    model.script("b", {"n": 2})
    envelope = await rig.run(team_on(api))
    assert (envelope.data, envelope.meta.tokens) == ({"n": 2}, model.tokens)
    assert "Let me see." in model.requests[1].text
    assert all(request.body["max_tokens"] == 100 for request in model.requests)
    assert ("response_format" in model.requests[2].body) == constrains
    first = (await rig.rows("model_calls"))[0]
    assert (first["cached_tokens"], first["reasoning_tokens"]) == (7, 0 if api == "anthropic" else 2)


BOUNDED = """
    agents:
      - name: a
        output_schema:
          colour: [red, blue]
          "short?": {json_schema: {type: string, maxLength: 1999}}
          "notes?": {json_schema: {type: array, maxItems: 5000, items: {type: string, maxLength: 2000}}}
    flow: [{agent: a}]
"""


async def test_a_bound_that_would_crash_ollama_is_checked_on_the_reply_instead(rig, model):
    model.script("a", {"colour": "red", "notes": ["x" * 2001]}, {"colour": "blue"})
    servers = "providers: {p: {api: ollama, base_url: MODEL_URL}}\n    llm: {provider: p, model: m}"
    assert (await rig.run(f"    {servers}{BOUNDED}")).data["colour"] == "blue"
    sent = str(model.requests[0].body["response_format"])
    assert [bound in sent for bound in ("1999", "2000", "5000")] == [True, False, False]


@pytest.mark.usefixtures("real_local_model")
@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_the_real_ollama_answers_under_a_schema_with_large_bounds(alone):
    (alone.folder / "team.yaml").write_text(f"team: {alone.name}\non_failure: fail{dedent(BOUNDED)}")
    await alone.cli("run", "team.yaml", "Is the sky red or blue?", "--json")
    assert set(await alone.column("model_calls", "outcome")) == {"ok"}


async def test_minimax_gets_its_thoughts_back_whole(rig, model):
    said = '<think>{"n": 0}</think>\nLooking.'
    model.script("a", Reply(said, calls=[Call("echo", value=1)]), '<think>{"n": 0}</think>{"n": 1}')
    model.script("b", {"n": 2})
    await rig.run(team_on("minimax", "MiniMax-M2"))
    assert model.requests[1].body["messages"][2]["content"] == said
    assert model.requests[2].input == '{"n":1}'


@pytest.mark.parametrize(
    ("reply", "tries", "words"),
    [
        (HttpReply(400, "bad request"), 1, "bad request"),
        (HttpReply(401, "wrong key"), 1, "wrong key"),
        (HttpReply(429, {"error": {"message": "pay up", "code": "insufficient_quota"}}), 1, "pay up"),
        (HttpReply(500, "insufficient balance (1008)"), 1, "insufficient balance"),
        (HttpReply(200, BALANCE), 1, "insufficient balance"),
        (HttpReply(200, {"error": {"message": "upstream hiccup"}}), 3, "upstream hiccup"),
        (HttpReply(500, "input new_sensitive (1026)"), 1, "new_sensitive"),
        (HttpReply(429, "usage limit exceeded (2056)"), 1, "usage limit"),
        (HttpReply(429, {"error": {"message": "余额不足", "code": "1113"}}), 1, "余额不足"),
        (HttpReply(429, {"error": {"message": "shut", "type": "exceeded_current_quota_error"}}), 1, "shut"),
        (HttpReply(200, {"error": {"message": "no credits", "code": 402}}), 1, "no credits"),
        (HttpReply(400, [{"error": {"message": "in a list", "code": 400}}]), 1, "HTTP 400: in a list"),
        (HttpReply(503, "restarting"), 3, "restarting"),
        (HttpReply(429, "Request too large for m: Limit 30000, Requested 31538"), 1, "Request too large"),
        (HttpReply(429, "tomorrow", {"Retry-After": "86400"}), 1, "tomorrow"),
    ],
)
async def test_only_what_can_heal_is_retried_and_the_providers_words_survive(rig, model, reply, tries, words):
    model.always("a", reply)
    envelope = await rig.run("flow: [{agent: a}]")
    assert (envelope.error.code, len(model.requests), envelope.meta.tokens) == ("model_error", tries, 0)
    assert words in envelope.error.message


@pytest.mark.parametrize("finish", ["error", "abort", "insufficient_system_resource"])
async def test_a_reply_that_the_server_broke_off_is_charged_and_asked_for_again(rig, model, finish):
    model.script("a", completion(finish, {"content": "Refund the"}), "Refund the shipping only.")
    envelope = await rig.run("flow: [{agent: a}]")
    assert (envelope.data, envelope.meta.tokens) == ("Refund the shipping only.", model.tokens + 15)


async def test_thoughts_that_only_the_total_counts_are_output(rig, model):
    model.script("a", completion("stop", {"content": "ok"}, total_tokens=115))
    await rig.run("flow: [{agent: a}]")
    assert await rig.column("model_calls", "(output_tokens, reasoning_tokens)") == [[105, 100]]


async def test_anthropic_gets_a_temperature(rig, model):
    model.script("a", "ok")
    await rig.run(
        "providers: {p: {api: anthropic, base_url: MODEL_URL}}\n"
        "llm: {provider: p, model: m, temperature: 0.2}\nflow: [{agent: a}]"
    )
    assert model.requests[0].body["temperature"] == 0.2


async def test_retry_after_is_honoured(rig, model):
    model.script("a", HttpReply(429, "slow down", {"Retry-After": "2"}), "ok")
    await rig.run("flow: [{agent: a}]")
    first, second = map(datetime.fromisoformat, await rig.column("model_calls", "at"))
    assert (second - first).total_seconds() >= 2


async def test_a_server_that_cannot_be_reached_costs_nothing(rig):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        envelope = await rig.run(f'providers: {{scripted: {{base_url: "{url}"}}}}\nflow: [{{agent: a}}]')
    assert (envelope.error.code, envelope.meta.tokens) == ("model_error", 0)
    assert "cannot connect" in envelope.error.message


async def test_a_silently_trimmed_prompt_is_a_visible_warning(rig, model):
    model.script("a", Reply("ok", tokens=(2048, 1)))
    envelope = await rig.run("flow: [{agent: a}]", "word " * 10_000)
    assert "trimmed the prompt" in envelope.meta.warnings[0]


@pytest.mark.services
async def test_a_key_reaches_its_server_and_neither_history_nor_ledger(rig, model, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "sk-marker")
    model.script("a", HttpReply(401, "the key sk-marker is wrong"))
    envelope = await rig.run(team_on("openai", more=", api_key_env: SOME_KEY"))
    assert model.requests[0].headers["authorization"] == "Bearer sk-marker"
    [history] = await rig.histories(envelope.trace_id)
    kept = [event.SerializeToString() for event in history.events] + [orjson.dumps(await rig.rows("events"))]
    assert b"sk-marker" not in b"".join(kept)


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_a_key_lying_in_the_environment_is_sent_nowhere(rig, model, monkeypatch, api):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "sk-marker")
    model.script("a", HttpReply(400))
    await rig.run(team_on(api))
    assert "sk-marker" not in str(model.requests[0].headers)


async def test_a_worker_without_a_providers_variable_does_not_start(rig):
    with pytest.raises(RetinueError, match="needs the variable NO_SUCH_VARIABLE"):
        await rig.serve(team_on("openai", more=", api_key_env: NO_SUCH_VARIABLE"))

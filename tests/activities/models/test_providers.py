"""A team on each provider, against a stand-in for its host."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from hosts import KEY, TOKEN
from papers import pdf
from rig import write_team

from retinue import RetinueError, TeamError, endpoints, load_team
from retinue.memory.embedders import Embedder
from retinue.teams.providers import WELL_KNOWN
from retinue.testing import Call, HttpReply, Reply

ROOT = Path(__file__).parents[3]
AZURE = "https://shop.openai.azure.com"
THOUGHT = "Let me see."

# For each, a model, and what shows in the next request that its reasoning went back.
NAMED = {
    "openai": ("gpt-6.1-terra", THOUGHT),
    "azure": ("gpt-6.1-terra", THOUGHT),
    "anthropic": ("claude-sonnet-5-5", THOUGHT),
    "google": ("gemini-3.8-flash", "c2lnbmVk"),
    "google-cloud": ("gemini-3.8-flash", "c2lnbmVk"),
    "bedrock": ("global.anthropic.claude-sonnet-5-5", THOUGHT),
    "alibaba": ("qwen3.8-max", THOUGHT),
    "cerebras": ("gpt-oss-120b", THOUGHT),
    "deepseek": ("deepseek-v4-pro", THOUGHT),
    "fireworks": ("accounts/fireworks/models/gpt-oss-120b", THOUGHT),
    "groq": ("openai/gpt-oss-120b", THOUGHT),
    "minimax": ("MiniMax-M2.7", THOUGHT),
    "mistral": ("mistral-medium-latest", ""),
    "moonshotai": ("kimi-k3", THOUGHT),
    "openrouter": ("anthropic/claude-sonnet-4.6", '"signature": "signed"'),
    "together": ("openai/gpt-oss-120b", THOUGHT),
    "xai": ("grok-4.7", THOUGHT),
    "zai": ("glm-5.3", THOUGHT),
}
LOOP = """
agents:
  - {name: a, tools: [echo], output_schema: {n: int}}
  - {name: b, output_schema: {n: int}}
flow: [{agent: a}, {agent: b}]
"""


def team(llm, entry="", rest=LOOP):
    return f"llm: {llm}\n" + (f"providers: {{p: {entry}}}\n" if entry else "") + rest


async def run_the_loop(rig, host, llm, entry=""):
    first = Reply(calls=[Call("echo", value="ping"), Call("echo", value="")], reasoning=THOUGHT)
    host.script += [first, Call("echo", value=2), "no JSON", {"n": 1}, {"n": 2}]
    envelope = await rig.run(team(llm, entry))
    assert (envelope.error, envelope.data, envelope.meta.tokens, envelope.meta.warnings) == (
        None,
        {"n": 2},
        550,
        [],
    )
    return envelope


async def request_for(rig, host, llm, entry=""):
    host.script.append("ok")
    assert (
        await rig.run(team(llm, entry, "agents: [{name: a, tools: [echo]}]\nflow: [{agent: a}]"))
    ).data == "ok"
    return host.seen[0]


def test_each_hosted_provider_is_tested():
    assert NAMED.keys() == WELL_KNOWN.keys() - {"ollama", "vllm"}


@pytest.mark.parametrize("name", NAMED)
async def test_a_tool_loop_and_a_schema_complete_with_reasoning_sent_back_and_a_price(rig, host, name):
    model, sent_back = NAMED[name]
    envelope = await run_the_loop(rig, host, f"'{name}:{model}'")
    assert sent_back in json.dumps(host.seen[1].body)
    assert bool(envelope.meta.cost_usd) == (name != "alibaba")
    assert "8192" in json.dumps(host.seen[0].body)


@pytest.mark.services
@pytest.mark.parametrize("name", ["openai", "google-cloud", "bedrock", "alibaba"])
async def test_so_they_do_on_the_real_services_and_no_credential_is_kept(rig, host, name):
    envelope = await run_the_loop(rig, host, f"'{name}:{NAMED[name][0]}'")
    kept = b"".join(event.SerializeToString() for event in await rig.history_events(envelope.trace_id))
    assert (b"made-up" in kept, await rig.column("model_calls", "output_tokens")) == (False, [10] * 5)


async def test_openai_stores_nothing(rig, host):
    await run_the_loop(rig, host, "openai:gpt-6.1-terra")
    assert {(it.url, it.body["store"]) for it in host.seen} == {("/v1/responses", False)}
    assert host.seen[-1].body["text"]["format"]["type"] == "json_schema"


@pytest.mark.parametrize(
    ("settings", "entries"),
    [
        ("seed: 7", ""),
        ("max_tokens: 5", ""),
        ("extra_body: {reasoning_effort: low}", ""),
        ("temperature: 1", "providers: {openai: {api: openai}}"),
        ("temperature: 1", "providers: {openai: {base_url: 'https://api.openai.com/v1'}}"),
    ],
)
def test_a_team_that_needs_chat_completions_stays_on_it(tmp_path, settings, entries):
    body = f"llm: {{provider: openai, model: gpt-4o, {settings}}}\n{entries}\nflow: [{{agent: a}}]"
    assert load_team(write_team(tmp_path, body)).definition.models["a"][0].provider.api == "openai"


async def test_tools_on_chat_completions_are_refused_by_check_unless_reasoning_is_off(rig, host):
    entry = "{base_url: 'https://api.openai.com/v1', api_key_env: KEY}"
    with pytest.raises(TeamError, match=r"refuses the tools of `a`.*api: openai-responses"):
        load_team(rig.write(team("{provider: p, model: gpt-6-luna}", entry)))
    await run_the_loop(rig, host, "{provider: p, model: gpt-6-luna, reasoning: none}", entry)


def test_a_users_test_of_a_team_on_any_provider_reads_chat_completions(tmp_path, model):
    loaded = load_team(write_team(tmp_path, team("openai:gpt-6.1-terra")))
    assert model.serving(loaded).definition.models["a"][0].provider.api == "openai"


@pytest.mark.parametrize(
    ("api", "url", "asked"),
    [
        ("azure", "/", "/openai/v1/chat/completions"),
        (
            "azure",
            "?api-version=2024-10-21",
            "/openai/deployments/prod/chat/completions?api-version=2024-10-21",
        ),
        (
            "azure-responses",
            "/openai/deployments/prod/chat/completions?api-version=2024-10-21",
            "/openai/v1/responses",
        ),
        ("azure-responses", "/openai/v1/", "/openai/v1/responses"),
        ("azure-responses", "/openai/responses?api-version=2025-04-01-preview", None),
        ("openai", "/openai/deployments/prod/chat/completions?api-version=2024-10-21", None),
    ],
)
async def test_azure_takes_each_form_of_url_and_a_reasoning_deployment_of_any_name(
    rig, host, api, url, asked
):
    entry = f"{{api: {api}, base_url: '{AZURE}{url}', api_key_env: KEY}}"
    await run_the_loop(rig, host, "{provider: p, model: prod}", entry)
    assert (host.seen[0].url, host.seen[0].headers["api-key"]) == (asked or url, KEY)


async def test_a_url_of_another_deployment_is_refused(rig, host):
    entry = (
        f"{{api: azure, base_url: '{AZURE}/openai/deployments/big?api-version=2024-10-21', api_key_env: KEY}}"
    )
    with pytest.raises(RetinueError, match="another deployment than `small`"):
        await rig.serve(team("p:small", entry))


def test_geminis_extra_body_cannot_lift_the_cap(tmp_path):
    llm = "{provider: google, model: gemini-3.8-flash, extra_body: {generationConfig: {maxOutputTokens: 9}}}"
    with pytest.raises(TeamError, match="sets `maxOutputTokens`"):
        load_team(write_team(tmp_path, team(llm)))


async def test_only_a_secret_headers_value_is_struck_from_results(rig, monkeypatch):
    monkeypatch.setenv("SITE", "https://shop.example.com")
    monkeypatch.setenv("PASS", "made-up-0123456789")
    entry = "{base_url: MODEL_URL, headers: {HTTP-Referer: '${SITE}', X-Auth: '${PASS}'}}"
    rest = "agents: [{name: a}]\nflow: [{tool: echo}]"
    envelope = await rig.run(team("p:m", entry, rest), "https://shop.example.com made-up-0123456789")
    assert envelope.data == "https://shop.example.com [hidden]"


async def test_azure_with_no_key_signs_in_with_entra(rig, host):
    seen = await request_for(rig, host, "{provider: p, model: prod}", f"{{api: azure, base_url: '{AZURE}'}}")
    assert seen.headers["authorization"] == f"Bearer {TOKEN}"


async def test_a_deployment_has_the_price_and_the_ways_of_its_base_model(rig, host):
    envelope = await run_the_loop(rig, host, "{provider: azure, model: prod, base_model: gpt-6.1-terra}")
    assert (envelope.meta.cost_usd > 0, THOUGHT in json.dumps(host.seen[1].body)) == (True, True)


@pytest.mark.parametrize(
    ("api", "url", "model"),
    [
        ("openai", "https://gateway.example.com/v1", "m"),
        ("openai-responses", "https://gateway.example.com/v1", "m"),
        ("anthropic", "https://gateway.example.com", "m"),
        ("google", "https://gateway.example.com", "gemini-3.8-flash"),
        ("google-cloud", "https://gateway.example.com/v1", "gemini-3.8-flash"),
        ("bedrock", "https://gateway.example.com", "global.anthropic.claude-sonnet-5-5"),
    ],
)
async def test_a_gateway_gets_its_query_its_headers_and_the_extra_body(
    rig, host, monkeypatch, api, url, model
):
    monkeypatch.setenv("TEAM_SECRET", "open-sesame")
    headers = "{X-Team: 'x ${TEAM_SECRET}'}"
    entry = f"{{api: {api}, base_url: '{url}?route=a%20b', api_key_env: KEY, headers: {headers}}}"
    seen = await request_for(
        rig, host, f"{{provider: p, model: {model}, extra_body: {{text: {{mine: 1}}}}}}", entry
    )
    assert (bool(re.search(r"[?&]route=a(\+|%20)b", seen.url)), seen.headers["x-team"]) == (
        True,
        "x open-sesame",
    )
    assert '"mine": 1' in json.dumps(seen.body)
    assert "open-sesame" not in load_team(rig.folder).definition.model_dump_json()


@pytest.mark.parametrize(
    ("headers", "said"),
    [("{X-Api-Key: abc}", "looks like a secret"), ('{X-Team: "a\\r\\nb: c"}', "cannot be sent")],
)
def test_a_header_that_would_leak_or_break_a_request_is_refused(tmp_path, headers, said):
    with pytest.raises(TeamError, match=said):
        load_team(write_team(tmp_path, team("p:m", f"{{base_url: MODEL_URL, headers: {headers}}}")))


async def test_a_worker_without_a_providers_sdk_names_the_extra(rig, host, monkeypatch):
    monkeypatch.setattr(endpoints, "find_spec", lambda name: None)
    with pytest.raises(RetinueError, match=r"retinue\[google\]"):
        await rig.serve(team("google:gemini-3.8-flash"))


async def test_bedrock_without_credentials_says_so_and_costs_nothing(rig, host, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    envelope = await rig.run(team("bedrock:global.anthropic.claude-sonnet-5-5"))
    assert ("cannot sign in" in envelope.error.message, envelope.meta.tokens) == (True, 0)


@pytest.mark.parametrize("name", ["bedrock", "google"])
async def test_a_huge_reply_is_cut_off(rig, host, name):
    host.script.append(HttpReply(200, {"padding": "x" * 9_000_000}))
    assert (await rig.run(team(f"'{name}:{NAMED[name][0]}'"))).error.code == "too_large"


@pytest.mark.parametrize(
    ("llm", "expected"),
    [
        ("provider: openai, model: gpt-6.1-terra, reasoning: high", ['"effort": "high"', "32768"]),
        ("provider: azure, model: prod, reasoning: low", ['"effort": "low"', "reasoning.encrypted_content"]),
        ("provider: anthropic, model: claude-sonnet-5-5, reasoning: low", ['"effort": "low"']),
        (
            "provider: anthropic, model: claude-haiku-4-5, reasoning: high, max_tokens: 4000",
            ['"budget_tokens": 2048'],
        ),
        (
            "provider: bedrock, model: 'us.anthropic.claude-haiku-4-5-20251001-v1:0', reasoning: max",
            ["16384"],
        ),
        (
            "provider: bedrock, model: global.anthropic.claude-sonnet-5-5, reasoning: high, max_tokens: 900",
            ['"effort": "high"'],
        ),
        ("provider: google, model: gemini-3.8-flash, reasoning: low", ['"LOW"']),
        ("provider: groq, model: openai/gpt-oss-120b, reasoning: low", ['"reasoning_effort": "low"']),
        ("provider: groq, model: openai/gpt-oss-120b, reasoning: none", ['"reasoning_effort": "low"']),
        ("provider: xai, model: grok-3-mini, reasoning: max", ['"reasoning_effort": "high"']),
        ("provider: openai, model: gpt-4.1, reasoning: low", ['"store": false']),
        (
            "provider: openai, model: gpt-6-luna, extra_body: {reasoning_effort: none}",
            ['"reasoning_effort": "none"'],
        ),
        ("provider: azure, model: prod, seed: 7, max_tokens: 5", ['"seed": 7']),
        ("provider: openrouter, model: new/model, reasoning: low", ['"effort": "low"']),
        ("provider: zai, model: glm-5.1, reasoning: none", ['"type": "disabled"']),
        ("provider: mistral, model: mistral-medium-latest, seed: 7", ['"random_seed": 7']),
    ],
)
async def test_settings_take_each_providers_form(rig, host, llm, expected):
    sent = json.dumps((await request_for(rig, host, f"{{{llm}}}")).body)
    assert [it for it in expected if it not in sent] == [], sent


@pytest.mark.parametrize(
    ("llm", "expected"),
    [
        ("qwen3.8-max", {"max_completion_tokens": 1000, "thinking_budget": 500}),
        ("qwen3.5-plus, reasoning: none", {"max_completion_tokens": 1000, "enable_thinking": False}),
        ("qwen3-32b", {"max_tokens": 500, "thinking_budget": 500}),
        ("qwen-plus", {"max_tokens": 1000}),
        ("qwen-plus, reasoning: low", {"max_tokens": 750, "thinking_budget": 250, "enable_thinking": True}),
    ],
)
async def test_on_dashscope_the_cap_covers_the_thinking(rig, host, llm, expected):
    body = (await request_for(rig, host, f"{{provider: alibaba, max_tokens: 1000, model: {llm}}}")).body
    assert {key: it for key, it in body.items() if re.search("max|think|reason", key)} == expected


async def test_openrouters_own_cost_is_charged_and_its_real_reason_is_given(rig, host):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": '{"n": 1}'}}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15, "cost": 7.5}
    reply = {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "provider": "Azure"}
    upstream = {"provider_name": "Azure", "raw": json.dumps({"error": {"message": "no such region"}})}
    host.script += [
        HttpReply(200, reply | {"choices": [choice], "usage": usage}),
        HttpReply(400, {"error": {"code": 400, "message": "Provider returned error", "metadata": upstream}}),
    ]
    envelope = await rig.run(team("openrouter:anthropic/claude-sonnet-4.6"))
    assert (envelope.meta.cost_usd, "billed more" in envelope.meta.warnings[0]) == (7.5, True)
    assert "(Azure): no such region" in envelope.error.message


@pytest.mark.parametrize("step", ["agent: a", "run: 'tools.py:main'"], ids=["agent", "function"])
@pytest.mark.parametrize("api", ["openai", "openai-responses"])
async def test_with_the_users_own_key_openrouters_fee_is_not_the_whole_cost(rig, host, api, step):
    cost = {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}
    reply = {"id": "1", "model": "m", "provider": "Azure"}
    if api == "openai":
        call = "chat.completions.create(model='m', messages=SAID)"
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "ok"}}
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
        reply |= {"object": "chat.completion", "created": 1, "choices": [choice]}
    else:
        call = "responses.create(model='m', input=SAID)"
        text = {"type": "output_text", "text": "ok", "annotations": []}
        message = {
            "id": "2",
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [text],
        }
        usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        reply |= {"object": "response", "created_at": 1, "status": "completed", "output": [message]}
    host.script.append(HttpReply(200, reply | {"usage": usage | cost}))
    entry = f"{{base_url: 'https://openrouter.ai/api/v1', api: {api}, api_key_env: KEY}}"
    said = [{"role": role, "content": "hi"} for role in ("system", "user")]
    code = f"SAID = {said}\nasync def main(context, input):\n    await context.openai().{call}"
    envelope = await rig.run(
        team("p:openai/m", entry, f"agents: [{{name: a}}]\nflow: [{{{step}}}]"), "hi", code
    )
    assert (envelope.error, envelope.meta.cost_usd) == (None, 5.25)


def test_an_entry_is_priced_by_its_url(tmp_path):
    entry = "{base_url: 'https://api.x.ai/v1'}"
    [model] = load_team(write_team(tmp_path, team("p:grok-4.7", entry))).definition.models["a"]
    assert model.prices[0].output > 0


@pytest.mark.parametrize("name", ["google", "alibaba", "openai", "azure"])
async def test_each_text_gets_its_own_vector(host, tmp_path, name):
    loaded = load_team(write_team(tmp_path, f"memory: {{embedder: '{name}:e'}}\nflow: [{{tool: echo}}]"))
    host.script += ["ok"] * (2 if name == "alibaba" else 1)
    vectors = await Embedder(loaded.definition.embedding, tmp_path).vectors(["x" * n for n in range(1, 13)])
    assert [round(first / second) for first, second in vectors] == list(range(1, 13))


async def test_an_agents_memory_works_with_a_hosted_embedder(rig, host):
    host.script += ["ok"]
    flow = "flow: [{tool: knowledge.search, input: {query: pears}}]"
    assert (await rig.run(f"memory: {{embedder: 'google:e'}}\n{flow}")).status == "success"


@pytest.mark.parametrize(
    ("llm", "said"),
    [
        ("openai:gpt-5-mini", "`openai:gpt-5-mini` was retired on 2026-12-11; use `gpt-6.1-terra`"),
        ("google:gemini-2.5-pro", "was retired on 2026-12-01"),
        ("anthropic:claude-1.0", "was retired on 2024-11-06"),
        ("moonshotai:kimi-k2", "is deprecated"),
    ],
)
def test_check_warns_of_a_retired_model(tmp_path, llm, said):
    assert [it for it in load_team(write_team(tmp_path, team(llm))).warnings if said in str(it)]


def models_in_the_docs():
    files = subprocess.run(["git", "ls-files", "*.md", "retinue"], cwd=ROOT, capture_output=True, text=True)
    named = re.compile(rf"(?<![\w/-])(?:{'|'.join(NAMED)}):[A-Za-z][\w./-]*\w")
    texts = [
        (ROOT / name).read_text(errors="replace")
        for name in files.stdout.split("\n")
        if (ROOT / name).is_file()
    ]
    return sorted(
        {it for text in texts for it in named.findall(text) if not re.search("embed|:[A-Z_]+$", it)}
    )


@pytest.mark.parametrize("llm", models_in_the_docs())
async def test_each_model_that_the_docs_name_takes_tools_and_is_not_retired(rig, host, llm):
    assert "echo" in json.dumps((await request_for(rig, host, f"'{llm}'")).body)
    assert [
        str(it) for it in load_team(rig.folder).warnings if re.search("was retired|deprecated", str(it))
    ] == []


@pytest.mark.parametrize(
    ("name", "sent_as"),
    [
        ("openai", '"input_file"'),
        ("anthropic", '"document"'),
        ("google", '"inlineData"'),
        ("bedrock", '"document"'),
    ],
)
async def test_a_pdf_is_sent_in_each_apis_own_form(rig, host, name, sent_as):
    host.script.append("ok")
    body = team(f"'{name}:{NAMED[name][0]}'", rest="agents: [{name: a, vision: true}]\nflow: [{agent: a}]")
    assert (await rig.run(body, await rig.client.put_document(pdf("Hello.")))).data == "ok"
    assert sent_as in (sent := json.dumps(host.seen[0].body)) and "JVBERi0" in sent

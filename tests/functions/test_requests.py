"""What a function writes with an SDK reaches the step's model, within its cap, and is billed as the server bills."""

import pytest

from retinue.testing import Call, HttpReply, Reply

ASKS = {
    "chat": "client.chat.completions.create(model=context.model, messages=HELLO, {})",
    "responses": "client.responses.create(model=context.model, input=HELLO, {})",
    "messages": "client.messages.create(model=context.model, messages=HELLO, **(dict(max_tokens=9999) | dict({})))",
}
CAPS = {"chat": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}
ANTHROPIC = 'providers: {scripted: {base_url: "MODEL_URL", api: anthropic}}\n'


async def ask(rig, api, arguments="", then="return reply.model_dump(mode='json')", team="", client=None):
    code = f"""
HELLO = [{{"role": "user", "content": "hello"}}]

async def main(context, input):
    client = context.{client or ("anthropic" if api == "messages" else "openai")}()
    try:
        reply = await {ASKS.get(api, api).replace("{}", arguments)}
    except Exception as error:
        return [type(error).__name__, str(error)]
    {then}
"""
    provider = ANTHROPIC if api == "messages" and "providers" not in team else ""
    return await rig.run(f"{provider}{team}\nflow: [{{run: 'tools.py:main'}}]", None, code)


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", ASKS)
async def test_each_api_is_capped_billed_and_recorded(rig, model, api, streams):
    model.script("main", Reply("Good day.", [Call("find", order=1)], tokens=(50, 7), cached_tokens=20))
    then = (
        "return str([it.model_dump() async for it in reply])" if streams else "return str(reply.model_dump())"
    )
    ended = await ask(rig, api, f"stream={streams}, {CAPS[api]}=5000", then)
    assert "find" in ended.data and "'choices': []" not in ended.data
    assert (model.requests[0].body[CAPS[api]], ended.meta.tokens, ended.meta.warnings) == (100, 57, [])
    assert await rig.rows("model_calls", "cached_tokens, estimated") == [
        {"cached_tokens": 20, "estimated": False}
    ]
    [call] = await rig.client.prompts(ended.trace_id)
    assert (call["prompt"], call["reply"]) == (
        [{"role": "user", "text": "hello"}],
        'Good day.\nfind({"order":1})',
    )


async def test_a_cap_that_the_server_would_ignore_is_sent_as_one_that_it_knows(rig, model):
    model.script("main", "ok")
    await ask(rig, "chat", "max_completion_tokens=7")
    assert {key: it for key, it in model.requests[0].body.items() if "tokens" in key} == {"max_tokens": 7}


async def test_another_model_and_a_cut_reply_are_warned_of(rig, model):
    model.script("main", "word " * 500)
    ended = await ask(rig, "client.chat.completions.create(model='dearer', messages=HELLO)")
    assert model.requests[0].body["model"] == "m"
    assert ["asked for `dearer`" in it or "cut off" in it for it in ended.meta.warnings] == [True, True]


@pytest.mark.parametrize(
    ("api", "arguments", "said"),
    [
        ("chat", "n=5", "`n`"),
        ("chat", "web_search_options=dict()", "outside the grants"),
        ("chat", "extra_body=dict(plugins=[dict(id='web')])", "put it in `llm.extra_body`"),
        ("chat", "service_tier='priority'", "`priority`"),
        ("responses", "previous_response_id='r'", "send the whole conversation"),
        ("responses", "tools=[dict(type='web_search')]", "`web_search`"),
        ("messages", "tools=[dict(type='web_search_20250305', name='s')]", "`web_search_20250305`"),
        (
            "client.responses.create(model='m', input=[dict(content=[dict(type='input_file', file_id='f')])])",
            "",
            "`input_file`",
        ),
        ("client.embeddings.create(model='m', input='x')", "", "put any other request in a tool"),
    ],
)
async def test_what_could_pass_the_budget_or_the_grants_is_not_sent(rig, model, api, arguments, said):
    kind, message = (await ask(rig, api, arguments)).data
    assert (kind, said in message, model.requests) == ("BadRequestError", True, [])


async def test_the_wrong_client_is_named(rig, model):
    assert "use `context.anthropic()`" in (await ask(rig, "chat", team=ANTHROPIC)).data[1]
    assert model.requests == []


async def test_the_workflow_retries_and_then_falls_back(rig, model):
    model.script("main", *[HttpReply(503, "down")] * 3, "from the spare")
    llm = "llm: {provider: scripted, model: m, max_tokens: 100, fallback: ['scripted:spare']}"
    ended = await ask(rig, "chat", then="return reply.choices[0].message.content", team=llm)
    assert ended.data == "from the spare"
    assert await rig.column("model_calls", "model") == ["m", "m", "m", "spare"]
    assert "beyond_model, so: fallback" in str(await rig.client.trace(ended.trace_id))


async def test_a_fallback_that_has_another_api_is_passed_over(rig, model):
    model.always("main", HttpReply(503, "down"))
    team = 'providers: {scripted: {base_url: "MODEL_URL"}, other: {base_url: "MODEL_URL", api: anthropic}}\n'
    team += "llm: {provider: scripted, model: m, max_tokens: 100, fallback: ['other:spare']}"
    ended = await ask(rig, "chat", team=team)
    assert ended.data[0] == "InternalServerError"
    assert [it for it in ended.meta.warnings if "`other:spare` lacks the API" in it]
    assert set(await rig.column("model_calls", "model")) == {"m"}


async def test_a_servers_refusal_is_the_sdks_own_error_and_shows_no_key(rig, model, monkeypatch):
    monkeypatch.setenv("SPARE_KEY", "made-up-key-for-a-test")
    model.script("main", HttpReply(401, "made-up-key-for-a-test is wrong"))
    team = 'providers: {scripted: {base_url: "MODEL_URL", api_key_env: SPARE_KEY}}'
    kind, message = (await ask(rig, "chat", team=team)).data
    assert (kind, "made-up" in message) == ("AuthenticationError", False)
    assert model.requests[0].headers["authorization"] == "Bearer made-up-key-for-a-test"


async def test_a_reply_with_no_usage_is_charged_its_reservation(rig, model):
    model.script("main", Reply("ok", reports_usage=False))
    assert (await ask(rig, "chat")).meta.tokens > model.tokens
    assert await rig.column("model_calls", "estimated") == [True]


async def test_an_image_reserves_an_images_tokens_and_not_its_bytes(rig, model):
    model.script("main", Reply("a cat", tokens=(900, 2)))
    image = "dict(type='image_url', image_url=dict(url='data:image/png;base64,' + 'A' * 900_000))"
    request = f"client.chat.completions.create(model='m', messages=[dict(role='user', content=[{image}])])"
    ended = await ask(rig, request, team="budget: {tokens: 10000}")
    assert (ended.status, ended.meta.tokens) == ("success", 902)
    assert (await rig.client.prompts(ended.trace_id))[0]["prompt"] == [
        {"role": "user", "text": "[image_url]"}
    ]


async def test_a_step_with_no_model_says_so_and_starts_no_local_one(rig):
    ended = await ask(rig, "chat", team="llm: {}")
    assert ended.data == ["RuntimeError", "this step has no model; give it or its team an `llm`"]

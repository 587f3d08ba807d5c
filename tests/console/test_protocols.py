"""Conversations over HTTP, and the real clients of OpenAI's API and of MCP, against a real `serve`."""

import asyncio
import base64
import json
import shutil
import sqlite3
import sys
from contextlib import closing

import httpx2
import openai
import pytest
from fastapi import FastAPI
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from papers import pdf
from rig import environment, until
from served import Served

import retinue
from retinue import load_team
from retinue.testing import Call, Gate, HttpReply, Reply

pytestmark = pytest.mark.services

TEAPOT = Call("orders.refund", order_id=1002, sku="TEAPOT", amount_cents=3400, reason="damaged")
PAY = "@tool\ndef pay(): return did('pay')"
PAYS = "silence: [unapproved_write]\nagents: [{name: a, instructions: Be brief., tools: [pay]}]\nflow: [{agent: a}]"
STREAM = {"Accept": "text/event-stream"}


@pytest.fixture
async def served(rig):
    return await Served.start(rig)


@pytest.fixture
async def shop(rig, model, tmp_path):
    """Serves the example, and gives a function that counts its refunds."""
    folder = shutil.copytree("examples/shop", tmp_path / "shop", ignore=shutil.ignore_patterns("shop.db"))
    (file := folder / "team.yaml").write_text(file.read_text().replace("team: shop", f"team: {rig.name}"))

    def refunds():
        with closing(sqlite3.connect(folder / "shop.db")) as db:
            return db.execute("SELECT count(*) FROM refunds WHERE order_id = 1002").fetchone()[0]

    async with rig.client.worker(model.serving(load_team(folder, model="openai:scripted"))):
        yield refunds


async def sdk(rig, served, **options):
    token = await served.token("app", tenants=["ada"])
    return await rig.enter_async_context(
        openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key=token, **options)
    )


async def approve(rig, id):
    rig.tasks.append(task := await rig.client.task(id))
    await rig.answer(await rig.hold(task), "approve")
    return task


def user(text):
    return {"role": "user", "content": text}


def events_in(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]


async def test_a_conversation_over_http_goes_through_an_approval(rig, model, served, shop):
    model.script("assistant", TEAPOT, "It is refunded.", "You are welcome.")
    token, key = await served.token("app", tenants=["ada"]), {"Idempotency-Key": "k"}
    (first, chat), (second, same) = [
        await served.ask("POST", "/api/conversations", token, key, json={"team": rig.name}) for _ in range(2)
    ]
    assert (first, second, same["id"], chat["tenant"]) == (201, 200, chat["id"], "ada")
    path = f"/api/conversations/{chat['id']}"
    status, waiting = await served.ask("POST", f"{path}/messages", token, json={"input": "It came cracked."})
    location = served.headers["Location"]
    assert (status, waiting["status"], "colleague" in waiting["text"]) == (202, "waiting", True)
    status, queued = await served.ask(
        "POST", f"{path}/messages", token, json={"input": "Thanks.", "id": "m2"}
    )
    assert (status, queued["status"]) == (202, "queued")

    async with served.http.get(
        served.url + location, headers=STREAM | {"Authorization": f"Bearer {token}"}
    ) as reply:
        await reply.content.readuntil(b"event: hold")
        await approve(rig, chat["id"])
        events = events_in(await reply.text())
    assert "".join(it["text"] for it in events if it["kind"] == "text") == "It is refunded."
    assert (events[-1]["result"]["kind"], shop()) == ("answer", 1)
    assert (await served.ask("GET", f"{path}/messages/m2", token))[1]["response"][
        "data"
    ] == "You are welcome."
    assert (await served.ask("GET", f"{path}/messages/m3", token))[0] == 404
    assert (await served.ask("POST", f"{path}/end", token))[0] == 202
    await rig.result()
    view = (await served.ask("GET", path, token))[1]
    assert (view["status"], [it["input"] for it in view["rounds"]]) == (
        "ended",
        ["It came cracked.", "Thanks."],
    )
    assert (await served.ask("POST", f"{path}/messages", token, json={"input": "More."}))[0] == 422


async def test_an_applications_token_has_only_its_own_tasks(rig, model, served):
    model.always("a", "Hello there.")
    await rig.serve("flow: [{agent: a}]")
    ours, theirs, new = await served.token("app"), await served.token("app", "other"), {"team": rig.name}
    _, text = await served.ask("POST", "/api/tasks", ours, STREAM | {"Idempotency-Key": "k"}, json=new)
    path, events = served.headers["Location"], events_in(text)
    assert ("".join(it.get("text", "") for it in events), events[-1]["result"]["status"]) == (
        "Hello there.",
        "success",
    )
    assert (await served.ask("GET", path, ours))[1]["result"]["data"] == "Hello there."
    assert (await served.ask("POST", "/api/tasks", theirs, {"Idempotency-Key": "k"}, json=new))[0] == 201
    chat = (await served.ask("POST", "/api/conversations", ours, json=new))[1]["id"]
    rig.tasks.append(await rig.client.task(chat))
    for method, route, status in [
        ("GET", path, 404),
        ("POST", f"{path}/cancel", 404),
        ("GET", f"/v1/chat/completions/{path.rpartition('/')[2]}", 404),
        ("GET", f"/api/conversations/{chat}", 404),
        ("POST", f"/api/conversations/{chat}/end", 404),
        *(("GET", it, 403) for it in ("/api/tasks", "/api/holds", f"{path}/events", "/tasks")),
    ]:
        assert (await served.ask(method, route, theirs))[0] == status, route
    inexact = json.dumps(new | {"input": 0}).replace("0}", "0.12345678901234567890123}")
    assert "exactly" in (await served.ask("POST", "/api/tasks", ours, data=inexact))[1]["detail"]


async def test_openais_sdk_uses_the_shop_through_an_approval(rig, model, served, shop):
    model.script("assistant", Reply("One moment.", [TEAPOT]), "It is refunded.", "Five days.")
    client = await sdk(rig, served)
    assert rig.name in [it.id async for it in client.models.list()]
    messages = [user("My teapot came cracked.")]
    waiting = await client.chat.completions.create(model=rig.name, messages=messages)
    assert (waiting.retinue["status"], waiting.usage.total_tokens) == ("waiting", model.tokens)
    messages += [waiting.choices[0].message.to_dict(), user("How long does it take?")]
    meanwhile = await client.chat.completions.create(model=rig.name, messages=messages)
    assert (meanwhile.id, "not acted on your new message" in meanwhile.choices[0].message.content) == (
        waiting.id,
        True,
    )

    await (await approve(rig, waiting.id)).result()
    done = await client.chat.completions.retrieve(waiting.id)
    assert (done.choices[0].message.content, done.usage.total_tokens, shop()) == (
        "It is refunded.",
        model.tokens,
        1,
    )
    before, options = model.tokens, {"stream": True, "stream_options": {"include_usage": True}}
    chunks = [
        it async for it in await client.chat.completions.create(model=rig.name, messages=messages, **options)
    ]
    assert "".join(it.choices[0].delta.content or "" for it in chunks[:-1]) == "Five days."
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.total_tokens) == (
        "stop",
        model.tokens - before,
    )
    said = [(it["role"], it["content"]) for it in model.requests[-1].body["messages"][1:]]
    assert [role for role, _ in said] == ["user", "assistant", "user"]
    assert (said[1][1].endswith("It is refunded."), said[2][1]) == (True, "How long does it take?")
    messages += [meanwhile.choices[0].message.to_dict(), user("Is all of it done?")]
    model.script("assistant", "Only the refund.")
    await client.chat.completions.create(model=rig.name, messages=messages)
    assert "not acted on your new message" in model.requests[-1].body["messages"][-2]["content"]
    assert "My teapot came cracked." in str(await rig.client.prompts(chunks[0].id))


async def test_an_sdks_retry_or_a_repeated_request_repeats_no_write(rig, model, served):
    model.script("a", Call("pay"), Reply("Paid.", gate=(gate := Gate())), "Nothing to do.", "Still nothing.")
    await rig.serve(PAYS, PAY)
    client, retries = await sdk(rig, served, timeout=2, max_retries=20), []

    async def note(request):
        retries.append(request.headers["x-stainless-retry-count"])

    client._client.event_hooks["request"].append(note)

    async def ask(text):
        return await client.chat.completions.create(model=rig.name, messages=[user(text)])

    asking = asyncio.create_task(ask("Pay."))
    await until(lambda: "1" in retries and gate.waiting)
    gate.open()
    assert ((await asking).retinue["repeated"], rig.effects) == (True, ["pay"])
    assert [(await ask("Pay.")).choices[0].message.content for _ in range(2)] == [
        "Nothing to do.",
        "Still nothing.",
    ]

    model.script("a", Call("pay"), "Paid.", "Another customer.")
    request, token = {"model": rig.name, "messages": [user("Pay again.")]}, client.api_key
    bodies = [request, request, request | {"safety_identifier": "bo"}]
    replies = [(await served.ask("POST", "/v1/chat/completions", token, json=it))[1] for it in bodies]
    assert ([it["retinue"]["repeated"] for it in replies], rig.effects) == ([False, True, False], ["pay"] * 2)


async def test_bad_text_a_sub_team_and_an_inexact_number_are_refused(rig, served):
    below = rig.write_other("below", "flow: [{tool: echo}]")
    await rig.serve("flow: [{team: below}]")
    token = await served.token("app")
    chat = (await served.ask("POST", "/api/conversations", token, json={"team": rig.name}))[1]["id"]
    rig.tasks.append(await rig.client.task(chat))
    listed = [it["id"] for it in (await served.ask("GET", "/v1/models", token))[1]["data"]]
    assert (rig.name in listed, below in listed) == (True, False)
    for path, body, status in [
        ("/v1/chat/completions", {"model": below, "messages": [user("Hi.")]}, 503),
        ("/v1/chat/completions", {"model": rig.name, "messages": [user("\ud83d")]}, 400),
        ("/v1/chat/completions", {"model": rig.name, "messages": [user(None)]}, 400),
        (f"/api/conversations/{chat}/messages", {"input": "\ud83d"}, 422),
        (f"/api/conversations/{chat}/messages", {"input": float("nan")}, 422),
        ("/mcp", {"params": {"n": 10**30}}, 422),
    ]:
        assert (await served.ask("POST", path, token, json=body))[0] == status, body


async def test_a_system_message_is_context_and_errors_have_openais_form(rig, model, served):
    model.script("a", "Read.", HttpReply(400, "No."), HttpReply(400, "No."))
    await rig.serve(PAYS, PAY)
    create = (client := await sdk(rig, served)).chat.completions.create
    file = {
        "type": "file",
        "file": {"file_data": f"data:application/pdf;base64,{base64.b64encode(pdf('Bill 7.')).decode()}"},
    }
    opening = [{"role": "system", "content": "Be a pirate."}, {"role": "assistant", "content": "Hi!"}]
    await create(model=rig.name, messages=[*opening, user([{"type": "text", "text": "Read it."}, file])])
    system, context, _, asked = model.requests[0].body["messages"]
    assert ("pirate" in system["content"], "Be brief." in system["content"]) == (False, True)
    assert ("Be a pirate." in context["content"], "Bill 7." in asked["content"]) == (True, True)

    with pytest.raises(openai.InternalServerError) as failed:
        await create(model=rig.name, messages=[user("Fail.")])
    assert (failed.value.code, len(model.requests)) == ("model_error", 2)
    with pytest.raises(openai.APIError, match="ended as model_error"):
        [it async for it in await create(model=rig.name, messages=[user("Fail too.")], stream=True)]
    for error, options in [
        (openai.NotFoundError, {"model": "gpt-4o"}),
        (openai.BadRequestError, {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        (openai.BadRequestError, {"messages": opening}),
        (openai.BadRequestError, {"messages": []}),
        (openai.PermissionDeniedError, {"extra_headers": {"Retinue-Tenant": "grace"}}),
    ]:
        with pytest.raises(error) as refused:
            await create(**{"model": rig.name, "messages": [user("Hi.")]} | options)
        assert refused.value.body["message"]
    with pytest.raises(openai.AuthenticationError):
        await client.with_options(api_key="rt_made_up").models.list()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_mcp_client_uses_the_shop_and_cannot_approve_its_own_task(rig, model, served, shop, mode):
    model.script("assistant", TEAPOT, "It is refunded.")
    token, reports = await served.token("operator"), []

    async def report(_progress, _total, message):
        reports.append(message)

    http = httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {token}", "Retinue-Tenant": "ada"}, timeout=60
    )
    async with (
        http,
        Client(streamable_http_client(f"{served.url}/mcp", http_client=http), mode=mode) as client,
    ):
        tool = next(it for it in (await client.list_tools()).tools if it.name == rig.name)
        assert tool.input_schema["properties"] == {"input": {"type": "string"}}
        assert (await client.call_tool(rig.name, {"input": 5})).is_error
        waiting = await client.call_tool(rig.name, {"input": "It came cracked."}, progress_callback=report)
        id = waiting.structured_content["task_id"]
        assert (waiting.structured_content["status"], id in reports[0]) == ("waiting", True)
        hold = await rig.hold(await rig.client.task(id))
        status, refusal = await served.ask(
            "POST", f"/api/holds/{hold.hold_id}/answer", token, json={"decision": "approve"}
        )
        assert (status, "another has to answer" in refusal["detail"]) == (409, True)
        assert (await client.call_tool(rig.name, {"input": "It came cracked."})).structured_content[
            "task_id"
        ] == id
        await (await approve(rig, id)).result()
        http.headers["Retinue-Tenant"] = "grace"
        assert (await client.call_tool("retinue_task_status", {"task_id": id})).is_error
        http.headers["Retinue-Tenant"] = "ada"
        done = await client.call_tool("retinue_task_status", {"task_id": id})
        assert (done.structured_content["result"], shop()) == ("It is refunded.", 1)


async def test_mcp_on_standard_input_brings_its_worker_and_keeps_what_tools_print_out(rig, model):
    model.script("a", {"n": 4})
    body = "input_schema: {n: int}\nagents: [{name: a, output_schema: {n: int}}]\nflow: [{tool: noisy}, {agent: a}]"
    rig.write(body, "@tool(effect='read')\ndef noisy(n: int):\n    print('noise')\n    return n")
    command = StdioServerParameters(
        command=sys.executable, args=["-m", "retinue", "mcp", str(rig.folder)], env=environment(rig.settings)
    )
    async with Client(command) as client:
        tool, _ = (await client.list_tools()).tools
        assert (tool.input_schema["required"], tool.output_schema["properties"]["result"]["required"]) == (
            ["n"],
            ["n"],
        )
        assert (await client.call_tool(rig.name, {"n": 2})).structured_content["result"] == {"n": 4}


async def test_an_application_mounts_the_api(rig, model):
    model.script("a", "Hello.")
    await rig.serve("flow: [{agent: a}]")
    (app := FastAPI()).mount("/agents", retinue.api(rig.client))
    token = await rig.client.create_token(rig.name, "app")
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://app") as http:
        client = openai.AsyncOpenAI(base_url="http://app/agents/v1", api_key=token, http_client=http)
        reply = await client.chat.completions.create(model=rig.name, messages=[user("Hi.")])
        assert reply.choices[0].message.content == "Hello."
        assert "error" in (await http.get("/agents/v1/models")).json()
        assert [(await http.get(f"/agents/{it}")).status_code for it in ("api/tasks", "login")] == [401, 404]

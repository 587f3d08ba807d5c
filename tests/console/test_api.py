import asyncio
import re
import subprocess
import sys
import time
from urllib.parse import quote

import pytest
from fastapi.routing import iter_route_contexts
from rig import until
from served import Served
from yarl import URL

from retinue.console.app import console
from retinue.links import Links
from retinue.schemas.bus import message_key

HELD = """
input_schema: {n: int}
agents: [{name: a}]
flow: [{approval: Go?}, {tool: echo, input: {value: '{{ input.n }}'}}]
"""


@pytest.fixture
async def served(rig):
    await rig.serve(HELD)
    return await Served.start(rig)


def routes(rig, task, hold):
    """For each route: a request, the least role that it takes, and what another tenant's token gets."""
    task, hold = quote(task, safe=""), quote(hold, safe="")
    order = {"team": rig.name, "agent": "a", "order": "release", "tenant": "ours"}
    new = {"team": rig.name, "input": {"n": 1}, "tenant": "ours"}
    chat, ours = (
        {"model": rig.name, "messages": [{"role": "user", "content": "1"}]},
        {"Retinue-Tenant": "ours"},
    )
    return {
        ("POST", "/api/tasks"): ("", {"json": new}, "operator", 403),
        ("GET", "/api/tasks"): ("", {}, "viewer", 200),
        ("GET", "/api/tasks/{id:path}"): (task, {}, "viewer", 404),
        ("GET", "/api/tasks/{id:path}/events"): (task, {}, "viewer", 404),
        ("POST", "/api/tasks/{id:path}/cancel"): (task, {}, "operator", 404),
        ("POST", "/api/tasks/{id:path}/signals/{name}"): (task, {"json": 1}, "operator", 404),
        ("POST", "/api/tasks/{id:path}/feedback"): (task, {"json": {"score": 1}}, "approver", 404),
        ("POST", "/api/conversations"): ("", {"json": {"team": rig.name, "tenant": "ours"}}, "operator", 403),
        ("GET", "/api/conversations/{id:path}"): (task, {}, "viewer", 404),
        ("POST", "/api/conversations/{id:path}/end"): (task, {}, "operator", 404),
        ("POST", "/api/conversations/{id:path}/messages"): (task, {"json": {"input": 1}}, "operator", 404),
        ("GET", "/api/conversations/{id:path}/messages/{message_id}"): (
            f"{task}/messages/m",
            {},
            "operator",
            404,
        ),
        ("GET", "/v1/models"): ("", {}, "viewer", 200),
        ("GET", "/v1/models/{team}"): (rig.name, {}, "viewer", 200),
        ("POST", "/v1/chat/completions"): ("", {"json": chat, "headers": ours}, "operator", 403),
        ("GET", "/v1/chat/completions/{id}"): (task, {}, "operator", 404),
        **{(it, "/mcp"): ("", {"headers": ours}, "operator", 403) for it in ("GET", "POST", "DELETE")},
        ("GET", "/api/holds"): ("", {}, "viewer", 200),
        ("GET", "/api/holds/{hold_id:path}"): (hold, {}, "viewer", 404),
        ("POST", "/api/holds/{hold_id:path}/answer"): (
            hold,
            {"json": {"decision": "approve"}},
            "approver",
            404,
        ),
        ("POST", "/api/topics/{topic}"): ("x", {"json": 1, "params": {"tenant": "ours"}}, "operator", 403),
        ("POST", "/api/alerts"): (
            "",
            {"json": {"alerts": []}, "params": {"tenant": "ours"}},
            "operator",
            403,
        ),
        **{
            ("GET", it): ("", {}, "viewer", 200)
            for it in ("/api/openapi.json", "/openapi.json", "/", "/tasks", "/agents")
        },
        ("GET", "/cost"): ("", {"params": {"by": "tenant"}}, "viewer", 200),
        ("GET", "/cost.csv"): ("", {"params": {"by": "tenant"}}, "viewer", 200),
        ("GET", "/event/{id:path}"): (task, {"params": {"name": "0" * 16}}, "viewer", 404),
        ("GET", "/value/{id:path}"): (task, {"params": {"stored": "0" * 64}}, "viewer", 404),
        ("GET", "/image/{id:path}"): (task, {"params": {"stored": "0" * 64}}, "viewer", 404),
        **{
            (it, "/signal/{id:path}"): (task, {"params": {"name": "x"}}, "operator", 404)
            for it in ("GET", "POST")
        },
        **{(it, "/undo/{id:path}"): (task, {}, "operator", 404) for it in ("GET", "POST")},
        ("POST", "/feedback/{id:path}"): (task, {"data": {"score": "1"}}, "approver", 404),
        ("POST", "/say/{id:path}"): (task, {}, "operator", 404),
        ("GET", "/try"): ("", {}, "operator", 200),
        ("POST", "/try"): ("", {"params": {"team": rig.name}, "data": {"tenant": "ours"}}, "operator", 403),
        ("GET", "/tasks/{id:path}"): (task, {}, "viewer", 404),
        ("POST", "/tasks/{id:path}/cancel"): (task, {}, "operator", 404),
        ("GET", "/holds/{hold_id:path}"): (hold, {}, "viewer", 404),
        ("POST", "/holds/{hold_id:path}"): (hold, {"data": {"decision": "approve"}}, "approver", 404),
        ("POST", "/agents"): ("", {"data": order}, "operator", 403),
        ("POST", "/logout"): ("", {}, "viewer", 303),
    }


async def test_each_route_refuses_no_token_a_weak_one_and_another_tenants(rig, served):
    hold = await rig.hold(await rig.start({"n": 1}, tenant="ours"))
    await until(lambda: rig.rows("holds"))
    await rig.client.freeze(rig.name, "a", by="ann", tenant="ours")
    table = routes(rig, hold.trace_id, hold.hold_id)
    declared = {
        (method, it.path)
        for it in iter_route_contexts(console(rig.client).routes)
        for method in it.methods or ()
    }
    assert declared - {("GET", "/login"), ("POST", "/login")} == set(table)

    weaker = {"approver": await served.token("viewer"), "operator": await served.token("approver")}
    stranger = await served.token("operator", tenants=["theirs"])
    for (method, route), (part, options, role, for_stranger) in table.items():
        path = re.sub(r"{.*}", part, route.replace("{name}", "go"))
        is_page = method == "GET" and not re.search("api|/v1|/mcp", route)
        for token in (None, "rt_made_up"):
            # An address with no valid token has a low rate limit.
            while (status := (await served.ask(method, path, token, **options))[0]) == 429:  # noqa: ASYNC110
                await asyncio.sleep(int(served.headers["Retry-After"]))
            assert status == (303 if is_page else 401), route
        if role in weaker:
            assert (await served.ask(method, path, weaker[role], **options))[0] == 403, route
        status, body = await served.ask(method, path, stranger, **options)
        assert (status, status == 200 and (hold.trace_id in str(body) or "ours" in str(body))) == (
            for_stranger,
            False,
        ), route
    assert await rig.hold() == hold


async def test_a_task_is_started_once_followed_answered_and_read(rig, served):
    token, key = await served.token("operator"), {"Idempotency-Key": "order 7"}
    new = {"team": rig.name, "input": {"n": 7}}
    replies = [
        await served.ask("POST", "/api/tasks", token, key, json=it)
        for it in (new, new, new | {"input": {"n": 8}})
    ]
    id = replies[1][1]["trace_id"]
    assert ([it[0] for it in replies], replies[0][1]["trace_id"]) == ([201, 200, 409], id)
    for wrong, status in [
        ({"input": {"n": "x"}}, 422),
        ({"team": "nobody"}, 404),
        ({"team": "team.yaml"}, 404),
        ({"model": "x:y"}, 422),
    ]:
        assert (await served.ask("POST", "/api/tasks", token, json=new | wrong))[0] == status
    following = asyncio.create_task(served.ask("GET", f"/api/tasks/{id}/events", token))
    rig.tasks.append(await rig.client.task(id))
    path, answer = (
        f"/api/holds/{(await rig.hold()).hold_id}/answer",
        {"decision": "approve", "by": "the boss"},
    )
    assert [(await served.ask("POST", path, token, json=answer))[0] for _ in range(2)] == [200, 409]

    events = re.findall(r"id: (.*)\nevent: (.*)\ndata: (.*)\n\n", (await following)[1])
    assert [it[1] for it in events] == await rig.column("events", "kind")
    assert await rig.column("holds", "decided_by") == [f"operator-{rig.name}"]
    rest = await served.ask("GET", f"/api/tasks/{id}/events", token, {"Last-Event-ID": events[-2][0]})
    assert re.findall("event: (.*)", rest[1]) == ["task_ended"]
    assert (await served.ask("GET", f"/api/tasks/{id}/events", token, {"Last-Event-ID": events[-1][0]}))[
        0
    ] == 204
    assert (await served.ask("GET", f"/api/tasks/{id}", token))[1]["result"]["data"] == 7
    assert (await served.ask("POST", f"/api/tasks/{id}/cancel", token))[0] == 409


async def test_a_hold_that_never_was_and_a_number_that_is_none_are_refused(rig, served):
    token, hold = await served.token("operator"), await rig.hold(await rig.start({"n": 1}))
    await until(lambda: rig.rows("holds"))
    assert (await served.ask("GET", f"/api/holds/{hold.trace_id}:00000000", token))[0] == 404
    for path, body in [
        ("/api/tasks", f'{{"team": "{rig.name}", "input": {{"n": 1, "more": NaN}}}}'),
        (f"/api/holds/{hold.hold_id}/answer", '{"decision": "approve", "data": [Infinity]}'),
        ("/api/topics/x", '{"n": NaN}'),
    ]:
        status, said = await served.ask("POST", path, token, {"Content-Type": "application/json"}, data=body)
        assert status // 100 == 4 and "NaN or Infinity" in str(said), path


async def test_the_events_of_a_terminated_task_come_to_an_end(rig, served):
    hold = await rig.hold(await rig.start({"n": 1}))
    await until(lambda: rig.rows("holds"))
    await (await rig.temporal()).get_workflow_handle(hold.trace_id).terminate()
    status, events = await served.ask(
        "GET", f"/api/tasks/{hold.trace_id}/events", await served.token("viewer")
    )
    assert (status, "event: hold_opened" in events) == (200, True)


async def test_a_stream_waits_for_events_that_the_last_one_has_overtaken(rig, served):
    task = await rig.start({"n": 1})
    await rig.answer(await rig.hold(task), "approve")
    await task.result()
    database, token = await rig.client.services.database(), await served.token("viewer")
    await database.change(
        "DELETE FROM retinue.event_log WHERE trace_id = {id:String} AND seq = 3", {"id": task.id}
    )
    url, headers = f"{served.url}/api/tasks/{task.id}/events", {"Authorization": f"Bearer {token}"}
    async with served.http.get(url, headers=headers) as reply:
        text = await reply.content.readuntil(b": waiting")
        await rig.client.verify(task.id, repair=True)
        text += await reply.read()
    assert [int(it) for it in re.findall(rb'data: {"seq":(\d+)', text)] == await rig.column("events", "seq")


@pytest.mark.services
async def test_the_end_of_a_stream_waits_for_a_sub_teams_events(rig):
    below = rig.write_other("below", "flow: [{tool: echo}]")
    id = (await rig.run("flow: [{team: below/}]", 1)).trace_id
    served, database = await Served.start(rig), await rig.client.services.database()
    await database.change("DELETE FROM retinue.event_log WHERE team = {team:String}", {"team": below})
    headers = {"Authorization": f"Bearer {await served.token('viewer')}"}
    async with served.http.get(f"{served.url}/api/tasks/{id}/events", headers=headers) as reply:
        text = await reply.content.readuntil(b": waiting")
        await rig.client.verify(id, repair=True)
        text += await reply.read()
    assert re.findall(rb"event: (\w+_ended)", text)[-2:] == [b"team_ended", b"task_ended"]


@pytest.mark.services
@pytest.mark.parametrize("workflow_task", [0, 1])
async def test_the_stream_of_a_task_that_was_reset_ends_with_its_new_end(rig, workflow_task):
    await rig.serve("flow: [{tool: echo}, {approval: Go?}]")
    served, task = await Served.start(rig), await rig.start(1)
    await rig.answer(await rig.hold(task), "approve")
    await task.result()
    hold = await rig.reset(task, (await rig.histories(task.id))[0], workflow_task)
    await until(lambda: rig.rows("events", where="chain_id != task_id"))
    headers = {"Authorization": f"Bearer {await served.token('viewer')}"}
    async with served.http.get(f"{served.url}/api/tasks/{task.id}/events", headers=headers) as reply:
        text = await reply.content.readuntil(b": waiting")
        await rig.answer(hold, "reject")
        text += await reply.read()
    assert re.findall(rb'event: task_ended\n.*?"status":"(\w+)"', text) == [b"rejected"]


async def test_a_session_needs_its_forms_own_token_and_ends_with_revocation(rig, served):
    hold = await rig.hold(await rig.start({"n": 1}))
    token = await served.token("approver")
    await served.ask("POST", "/login", data={"token": token, "next": "//elsewhere.example"})
    assert (served.headers["Location"], "HttpOnly" in served.headers["Set-Cookie"]) == ("/", True)
    cookie, path = {"Cookie": served.headers["Set-Cookie"].partition(";")[0]}, f"/holds/{hold.hold_id}"
    csrf = re.search(r'name="csrf" value="(\w+)"', (await served.ask("GET", path, None, cookie))[1])[1]
    assert "default-src 'none'" in served.headers["Content-Security-Policy"]
    assert (await served.ask("POST", path, None, cookie, data={"decision": "approve"}))[0] == 403
    assert (await served.ask("POST", f"/api{path}/answer", None, cookie, json={"decision": "approve"}))[
        0
    ] == 403
    assert token not in str(await rig.client.sql("SELECT * FROM access_tokens"))
    await rig.client.revoke_token(f"approver-{rig.name}")
    assert (await served.ask("POST", path, None, cookie, data={"decision": "approve", "csrf": csrf}))[
        0
    ] == 401


async def test_a_link_is_good_for_its_one_hold_until_it_expires(rig, served):
    own, other = [(await rig.hold(await rig.start({"n": 1}))).hold_id for _ in range(2)]
    good, old = (Links(rig.settings).signed("ann", int(time.time()) + it, "hold", own) for it in (60, -1))
    forged = (
        Links(rig.settings).signed("bob", 2**40, "hold", other).rpartition(".")[0]
        + "."
        + good.rpartition(".")[2]
    )
    for path, key in [
        (f"/holds/{other}", good),
        (f"/holds/{own}", old),
        (f"/holds/{own}", forged),
        (f"/api/holds/{own}/answer", good),
    ]:
        assert (
            await served.ask(
                "POST",
                path,
                params={"key": key},
                **{"json" if "api" in path else "data": {"decision": "approve"}},
            )
        )[0] == 401
    assert (await served.ask("GET", "/tasks", None, {"Cookie": f"retinue_session={good}"}))[0] == 303
    assert (await served.ask("GET", f"/holds/{own}", params={"key": good, "decision": "approve"}))[0] == 200
    assert all([await task.holds() for task in rig.tasks])


async def test_the_size_and_the_rate_of_requests_are_limited(served):
    token = await served.token("operator")
    assert (await served.ask("POST", "/api/topics/x", token, json="x" * 5_000_000))[0] == 413
    assert 429 in [(await served.ask("GET", "/api/holds"))[0] for _ in range(150)]
    assert (await served.ask("GET", "/api/holds", token))[0] == 200


@pytest.mark.slow
async def test_schemathesis_finds_no_server_error(rig, served):
    await rig.start({"n": 1})
    options = [
        "--checks",
        "not_a_server_error",
        "--max-examples",
        "25",
        "--seed",
        "1",
        "--rate-limit",
        "28/s",
    ]
    header = f"Authorization: Bearer {await served.token('operator')}"
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{served.url}/api/openapi.json",
        "--url",
        served.url,
        "-H",
        header,
    ]
    ran = await asyncio.to_thread(
        subprocess.run, [*command, *options], cwd=rig.folder, capture_output=True, text=True
    )
    assert (ran.returncode, "Tested: 17" in ran.stdout) == (0, True), (
        ran.stdout[-5000:] + ran.stderr + served.log.read_text()[-3000:]
    )


def test_no_message_id_spells_another_tenants_key():
    assert message_key(theirs := message_key("order-1", "theirs"), "default") != theirs


@pytest.mark.services
async def test_a_signal_over_http_reaches_its_task_by_id_or_by_key(rig):
    await rig.serve("flow: [{wait_for: one, schema: int}, {wait_for: two, key: input, schema: int}]")
    served, task = await Served.start(rig), await rig.start(rig.name)
    token, path = await served.token("operator"), f"/api/tasks/{task.id}"
    await until(task.waits)
    shown = (await served.ask("GET", path, token))[1]
    assert (shown["status"], shown["waits"][0]["signal"], shown["holds"]) == ("waiting", "one", [])
    replies = [await served.ask("POST", f"{path}/signals/one", token, json=it) for it in ("x", 1, 1)]
    assert [(status, body.get("duplicate")) for status, body in replies] == [
        (422, None),
        (200, False),
        (200, True),
    ]
    await until(lambda: rig.rows("tasks", "waits_for", "position(waits_for[1], 'two')"))
    by_key = [
        (await served.ask("POST", f"/api/topics/two?key={rig.name}", token, json=it))[0] for it in ("x", 2)
    ]
    assert (by_key, (await task.result()).data) == ([422, 202], 2)
    assert (await served.ask("POST", f"{path}/signals/one", token, json=3))[0] == 409


@pytest.mark.services
async def test_the_pages_correct_a_call_show_a_wait_and_settle_an_undo(rig):
    tools = "@tool\ndef back(n: int): raise ToolError('no')\n@tool(approval=True, undo=back)\ndef pay(n: int): did(n)"
    hold = await rig.held("flow: [{tool: pay}, {wait_for: shipped}]", 9, tools)
    served, [task] = await Served.start(rig), rig.tasks
    token = await served.token("operator")

    async def shows(path, words):
        return words in (await served.ask("GET", path, token))[1]

    async def answer(hold, **form):
        return (await served.ask("POST", f"/holds/{quote(hold.hold_id)}", token, data=form))[0]

    assert await shows(f"/holds/{quote(hold.hold_id)}", "Correct the call")
    forms = [{"decision": "approve", "corrects": "1", "call.n": it} for it in ("[4]", "4")]
    assert [await answer(hold, **form) for form in forms] == [409, 303]
    await until(lambda: shows(f"/tasks/{task.id}", "waits for the signal <code>shipped</code>"))
    await until(lambda: shows(f"/tasks?search={task.id}", "for the signal <code>shipped</code>"))
    await task.cancel()
    hold = await rig.hold()
    assert await shows(f"/holds/{quote(hold.hold_id)}", "Leave it standing")
    assert (await answer(hold, decision="resolve"), rig.effects) == (303, ["4"])
    await until(lambda: shows(f"/tasks/{task.id}", "Undone, or still standing"))


@pytest.mark.services
async def test_an_id_may_end_like_a_route_and_a_signal_be_named_like_one(rig):
    await rig.serve("flow: [{wait_for: cancel}]")
    served, task = await Served.start(rig), await rig.start(id=f"{rig.name}/events")
    token, path = await served.token("operator"), f"/api/tasks/{quote(task.id, safe='')}"

    async def ask(method, path, **options):
        # aiohttp would otherwise decode the slash itself.
        url, headers = URL(served.url + path, encoded=True), {"Authorization": f"Bearer {token}"}
        async with served.http.request(method, url, headers=headers, **options) as reply:
            return await reply.text()

    assert f'"trace_id":"{task.id}"' in await ask("GET", path)
    await ask("POST", f"{path}/signals/cancel", json="go on")
    assert (await task.result()).data == "go on"
    assert "event: task_ended" in await ask("GET", f"{path}/events")


@pytest.mark.services
async def test_the_pages_mark_a_dry_run_refuse_a_blank_message_and_ask_for_all_that_a_signal_needs(rig):
    await rig.serve(
        "flow: [{id: a, wait_for: news, schema: {x: int}}, {id: b, wait_for: news, schema: {y: int}}]"
    )
    await rig.known()
    served, task, dry = await Served.start(rig), await rig.start(), await rig.start(trial="dry")
    token = await served.token("operator")
    await dry.result()
    assert "This is a dry run." in (await served.ask("GET", f"/tasks/{dry.id}", token))[1]
    status, page = await served.ask(
        "POST", f"/try?team={rig.name}", token, data={"way": "chat", "input": " "}
    )
    assert (status, "write a message first" in page) == (422, True)
    await until(lambda: rig.rows("tasks", where="status = 'waiting'"))
    assert "running" not in (await served.ask("GET", f"/tasks/{task.id}", token))[1]
    form = {"data.x": "1", "data.y": "2"}
    assert (await served.ask("POST", f"/signal/{task.id}?name=news", token, data=form))[0] == 303

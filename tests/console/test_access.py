"""A token's limit to tenants in notices and links, and the end of a session."""

import asyncio
import re
import time
from contextlib import nullcontext
from dataclasses import replace

import httpx2
import pytest
from aiohttp import web
from rig import until
from served import Served

from retinue.analytics.tokens import hash_of
from retinue.console import sse
from retinue.console.app import console
from retinue.links import Links


@pytest.fixture
def retinue_settings(retinue_settings):
    return replace(retinue_settings, console_url="http://console")


@pytest.fixture
async def inbox(rig):
    """The notices of a team that tells a group and one approver, by the path of each one's webhook."""
    received = {"group": [], "own": []}

    async def take(request):
        received[request.match_info["name"]].append(await request.json())
        return web.Response()

    app = web.Application()
    app.router.add_post("/{name}", take)
    await (runner := web.AppRunner(app)).setup()
    rig.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    await rig.serve(f"""
        holds: {{notify: ["{url}/group", {{url: "{url}/own", approver: ann-{rig.name}}}]}}
        flow:
          - {{repeat: [{{tool: echo}}], until: input != 'loop', max: 2}}
          - {{approval: Go}}
    """)
    return received


class Transport(httpx2.ASGITransport):
    async def handle_async_request(self, request):
        # The simulator cannot see FastAPI's threads, and would skip to a hold's timeout while one is at work.
        with getattr(asyncio.get_running_loop(), "real_time", nullcontext)():
            return await super().handle_async_request(request)


async def browser(rig):
    """A client of a console of its own, which shares with the others only what separate processes would."""
    transport = Transport(console(rig.client))
    return await rig.enter_async_context(httpx2.AsyncClient(transport=transport, base_url="http://console"))


async def outcomes(rig, count):
    async def enough():
        return sorted(found) if len(found := await rig.column("notices", "outcome")) >= count else None

    return await until(enough)


async def test_an_approver_hears_only_of_her_own_tenants(rig, inbox):
    await rig.client.create_token(f"Ann-{rig.name}", "approver", tenants=["ours"])
    for input, tenant in [("hold", "theirs"), ("loop", "theirs"), ("hold", "ours")]:
        await rig.start(input, tenant=tenant)
    assert await outcomes(rig, 6) == ["sent"] * 4 + ["withheld"] * 2
    assert ([it["tenant"] for it in inbox["own"]], len(inbox["group"])) == (["ours"], 3)
    answered = await (await browser(rig)).post(inbox["own"][0]["link"], data={"decision": "approve"})
    assert (answered.status_code, (await rig.result()).status) == (303, "success")


async def test_a_link_obeys_a_later_limit_and_revoking_the_token_does_not_lift_it(rig, inbox):
    name, page = f"ann-{rig.name}", await browser(rig)
    await rig.start("hold", tenant="theirs")
    [notice] = await until(lambda: inbox["own"])

    async def statuses():
        shown = await page.get(notice["link"])
        answered = await page.post(notice["link"], data={"decision": "approve"})
        return shown.status_code, answered.status_code

    await rig.client.create_token(name, "approver", tenants=["ours"])
    assert await statuses() == (404, 404)
    await rig.client.revoke_token(name)
    assert await statuses() == (404, 404)
    await rig.client.create_token(name, "approver")
    assert await statuses() == (200, 303)


async def test_a_notice_to_one_person_waits_until_her_limit_can_be_read(rig, inbox):
    if not hasattr(rig, "simulation"):
        pytest.skip("only the simulator's ClickHouse can be taken away from one test")
    await rig.client.create_token(f"ann-{rig.name}", "approver", tenants=["ours"])
    database = await rig.client.services.database()
    database.is_down = True
    for tenant in ("theirs", "ours"):
        await rig.start("hold", tenant=tenant)
    await until(lambda: len(inbox["group"]) == 2)
    assert inbox["own"] == []
    database.is_down = False
    assert await outcomes(rig, 4) == ["sent"] * 3 + ["withheld"]
    assert [it["tenant"] for it in inbox["own"]] == ["ours"]


async def sign_in(page, token):
    cookie = (await page.post("/login", data={"token": token})).headers["Set-Cookie"].partition(";")[0]
    page.cookies.clear()
    return cookie


async def sign_out(page, cookie):
    csrf = re.search(r'name="csrf" value="(\w+)"', (await page.get("/", headers={"Cookie": cookie})).text)[1]
    return await page.post("/logout", headers={"Cookie": cookie}, data={"csrf": csrf})


async def is_admitted(page, cookie):
    return {200: True, 401: False}[(await page.get("/api/holds", headers={"Cookie": cookie})).status_code]


async def test_signing_out_ends_that_session_at_every_console_and_no_other_session(rig):
    token = await rig.client.create_token(rig.name, "viewer")
    here, beside = await browser(rig), await browser(rig)
    ended, other = await sign_in(here, token), await sign_in(here, token)
    assert await is_admitted(beside, ended)
    assert (await sign_out(here, ended)).status_code == 303
    for page in (here, beside, await browser(rig)):
        assert [await is_admitted(page, it) for it in (ended, f"{ended}.x", other)] == [False, False, True]
    assert [it["name"] for it in await rig.client.tokens() if it["name"] in ("", rig.name)] == [rig.name]


async def test_a_sessions_stream_goes_on_behind_a_proxy_that_asks_for_a_password(rig, monkeypatch):
    monkeypatch.setattr(sse, "_KEEP_ALIVE_SECONDS", 0.01)
    await rig.run("flow: [{tool: echo, input: {value: done}}]")
    page = await browser(rig)
    cookie = await sign_in(page, await rig.client.create_token(rig.name, "operator"))
    headers = {"Cookie": cookie, "Accept": sse.MEDIA_TYPE, "Authorization": "Basic YW5uOnB3"}
    assert "event: end" in (await page.get(f"/api/tasks/{rig.tasks[-1].id}", headers=headers)).text


async def test_a_session_from_release_0_1_0_works_until_it_is_signed_out_of(rig):
    hashed, page = hash_of(await rig.client.create_token(rig.name, "viewer")), await browser(rig)
    cookie = f"retinue_session={Links(rig.settings).signed(hashed, int(time.time()) + 3600, 'session')}"
    await sign_out(page, cookie)
    assert not await is_admitted(await browser(rig), cookie)


async def test_signing_out_during_an_outage_holds_at_that_console_and_says_what_is_left(rig):
    if not hasattr(rig, "simulation"):
        pytest.skip("only the simulator's ClickHouse can be taken away from one test")
    page = await browser(rig)
    cookie = await sign_in(page, await rig.client.create_token(rig.name, "viewer"))
    (await rig.client.services.database()).is_down = True
    reply = await sign_out(page, cookie)
    assert (reply.status_code, "Max-Age=0" in reply.headers["Set-Cookie"]) == (503, True)
    assert ("until the token is revoked" in reply.text, await is_admitted(page, cookie)) == (True, False)


@pytest.mark.services
async def test_a_real_console_obeys_both_from_what_another_process_has_stored(rig, inbox):
    served, page = await Served.start(rig), await browser(rig)
    await rig.start("hold", tenant="theirs")
    [notice] = await until(lambda: inbox["own"])
    link = notice["link"].removeprefix("http://console")
    assert (await served.ask("GET", link))[0] == 200
    cookie = await sign_in(page, await served.token("approver", "ann", tenants=["ours"]))
    assert (await served.ask("GET", link))[0] == 404

    assert (await served.ask("GET", "/api/holds", None, {"Cookie": cookie}))[0] == 200
    await sign_out(page, cookie)
    assert (await served.ask("GET", "/api/holds", None, {"Cookie": cookie}))[0] == 401

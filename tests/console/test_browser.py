from urllib.parse import quote

from aiohttp import web
from playwright.async_api import expect
from rig import until
from served import Served

from retinue.testing import Call

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'><b id=injected>{{7*7}}</b>"


async def test_an_approver_follows_a_notices_link_approves_and_sees_the_task_finish(alone, page):
    rig, links = alone, {}

    async def take(request):
        links[request.path] = (await request.json())["text"]
        return web.Response()

    app = web.Application()
    app.router.add_post("/{name}", take)
    await (runner := web.AppRunner(app)).setup()
    rig.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    chat, served = f"http://127.0.0.1:{runner.addresses[0][1]}", await Served.start(rig)
    body = f"""
        holds: {{approvers: ann, notify: ["{chat}/group", {{url: "{chat}/ann", approver: ann}}]}}
        flow: [{{approval: Pay the refund?}}, {{tool: pay}}]
    """
    await rig.held(body, None, "@tool\ndef pay():\n    wait_for('paid')", id="ticket/17 @x")
    await until(lambda: len(links) == 2)
    group, own = (
        next(it for it in links[name].split() if it.startswith(served.url)) for name in ("/group", "/ann")
    )

    await page.goto(group)
    await expect(page.get_by_role("heading")).to_have_text("Sign in")
    await page.goto(own)
    await page.get_by_label("Note").fill("Fine by me.")
    await page.keyboard.press("Enter")
    assert await rig.hold()
    await page.get_by_role("button", name="Approve").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("Approved by ann")
    await expect(page.get_by_role("status")).to_contain_text("The task goes on.")
    rig.release("paid")
    await expect(page.get_by_role("status")).to_contain_text("The task has finished.")
    assert await rig.rows("holds", "decided_by, note") == [{"decided_by": "ann", "note": "Fine by me."}]

    await page.goto(served.first_link)
    await expect(page.get_by_text("Nothing waits for a person")).to_be_visible()


async def test_markup_in_a_ticket_stays_inert_on_every_page(rig, model, page):
    model.always(
        "a",
        lambda it: (
            MARKUP if "tool" in it.text and len(it.body["messages"]) > 2 else Call("echo", value=MARKUP)
        ),
    )
    body = """
        budget: {daily: {tokens: 100000, per: tenant}}
        agents: [{name: a, tools: [echo]}]
        flow: [{agent: a}, {approval: "{{ a }}", when: input != ''}, {fail: "{{ input }}"}]
    """
    closed = await rig.held(body, MARKUP, id=f"{rig.name}{MARKUP}", tenant=MARKUP)
    await rig.answer(closed, "approve", by=MARKUP, note=MARKUP)
    await rig.result()
    await rig.client.feedback(closed.trace_id, 0, by=MARKUP, note=MARKUP, expected=MARKUP)
    hold = await rig.hold(await rig.start(MARKUP, tenant=MARKUP))
    await until(lambda: rig.rows("holds", where=f"trace_id = '{hold.trace_id}'"))
    await rig.client.freeze(rig.name, "a", by="ann", note=MARKUP)
    served, events = await Served.start(rig), []
    page.on("dialog", lambda it: events.append(it.message))
    page.on("console", lambda it: "Content Security" in it.text and events.append(it.text))
    page.on("request", lambda it: it.url.startswith(served.url) or events.append(it.url))
    await page.goto(f"{served.url}/login?token={await served.token('operator', MARKUP)}")

    paths = [
        "/",
        "/tasks",
        f"/tasks?search={quote(MARKUP)}",
        "/cost?by=tenant",
        "/agents",
        f"/tasks/x{quote(MARKUP, safe='')}",
    ]
    paths += [
        f"/{kind}/{quote(id, safe='')}"
        for it in (closed, hold)
        for kind, id in (("holds", it.hold_id), ("tasks", it.trace_id))
    ]
    await page.goto(served.url + paths[-1])
    paths += [
        await link.get_attribute("href") for link in await page.locator("#steps a[href^='/event']").all()
    ]
    paths += [f"/signal/{hold.trace_id}?name={quote(MARKUP)}"]
    for path in paths:
        await page.goto(served.url + path)
        await expect(page.locator("main")).to_contain_text(MARKUP)
        assert await page.locator("#injected, body script, img[src=x]").count() == 0, path
        assert await page.evaluate("document.documentElement.scrollWidth") <= 390, path
    assert events == []

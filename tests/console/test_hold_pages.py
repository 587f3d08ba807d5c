"""An approver's day, in a browser."""

import asyncio
from urllib.parse import quote

from playwright.async_api import expect
from rig import until
from visitor import Visitor

from retinue.testing import Call, Reply

REFUND = """
@tool(approval=True)
def refund(order: str, amount: float, reason: str | None = None):
    "Pays money back to the customer's card."
    did(f"{order} {amount}")
"""


def path_of(hold):
    return f"/holds/{quote(hold.hold_id, safe='')}"


async def test_one_order_is_found_among_sixty_and_a_double_tap_pays_once_and_says_so(rig, page):
    await rig.serve("flow: [{tool: refund}]", REFUND)
    for n in range(60):
        await rig.start({"order": f"A-{n + 100}", "amount": n + 0.5})

    async def all_are_listed():
        return len(await rig.client.holds(team=rig.name)) == 60

    await until(all_are_listed)
    ann = await Visitor.sign_in(rig, page, "approver")
    await ann.go(f"/?team={rig.name}")
    await ann.sees("1 to 50 of 60")
    await ann.check("inbox")
    await ann.follow("Next")
    await expect(page.locator(".holds li")).to_have_count(10)

    await ann.type("Search", "a-142")
    await ann.submit("Filter")
    await expect(page.locator(".holds li")).to_have_count(1)
    await ann.follow('refund(amount=42.5, order="A-142"')
    await ann.sees("The task ends as rejected")
    await ann.check("approval")
    form = await page.locator("main form").evaluate("it => Object.fromEntries(new FormData(it))")

    async def tap():
        return await page.request.post(page.url, form=form | {"decision": "approve"})

    for reply in await asyncio.gather(tap(), tap()):
        assert f"Approved by {ann.name}" in await reply.text() and "changed nothing" not in await reply.text()
    await ann.submit('Reject refund(amount=42.5, order="A-142"')
    await ann.sees(
        "your answer has changed nothing", f"Approved by {ann.name}", 'order="A-142"', "has finished"
    )
    await ann.check("approved")
    assert rig.effects == ["A-142 42.5"]


async def test_the_inbox_tells_of_new_holds_and_moves_no_row(rig, page):
    await rig.held("flow: [{tool: refund}]", {"order": "A-1", "amount": 1}, REFUND)
    await until(lambda: rig.client.holds(team=rig.name))
    ann = await Visitor.sign_in(rig, page, "approver")
    await ann.go(f"/?team={rig.name}")
    await ann.type("Search", "half typed")
    place = await page.locator(".holds li").bounding_box()
    await rig.start({"order": "A-2", "amount": 2})
    await ann.sees("1 new hold.")
    assert await page.locator(".holds li").bounding_box() == place
    await expect(page.get_by_label("Search")).to_have_value("half typed")
    await ann.check("new-holds")
    await ann.follow("1 new hold")
    await ann.sees('order="A-2"')


async def test_a_call_is_corrected_field_by_field_and_each_page_says_so(rig, model, page):
    model.script("a", Call("refund", order="A-7", amount=500), "Done.")
    hold = await rig.held("agents: [{name: a, tools: [refund]}]\nflow: [{agent: a}]", "Refund A-7", REFUND)
    ann = await Visitor.sign_in(rig, page, "approver")
    await ann.go(path_of(hold))
    await ann.sees("The agent is told, and goes on.")
    await ann.unfold("Correct the call")
    await ann.type("amount", "")
    await ann.submit("Approve refund, with your corrections")
    await expect(page.get_by_role("alert")).to_have_text("Not taken: fill in “amount”.")
    await expect(page.get_by_role("alert")).to_be_in_viewport()
    await ann.type("amount", "50")
    await ann.check("correction")
    await ann.submit("Approve refund, with your corrections")
    await ann.sees("With a correction: amount=50", "has finished")
    await ann.follow("See the task")
    await ann.sees("an approver corrected it from refund(amount=500")
    assert rig.effects == ["A-7 50.0"]


async def test_a_write_in_doubt_is_confirmed_with_the_fields_that_its_tool_returns(rig, page):
    tools = """
        from pydantic import BaseModel, Field

        class Line(BaseModel):
            sku: str
            count: int = Field(gt=0)

        class Receipt(BaseModel):
            paid: bool
            lines: list[Line]

        @tool(timeout=0.2)
        async def mail() -> None:
            did("mail")
            await asyncio.sleep(600)

        @tool(timeout=0.2)
        async def pay() -> Receipt:
            await asyncio.sleep(600)
    """
    hold = await rig.held("flow: [{tool: mail}, {tool: pay}]", tools=tools)
    ann = await Visitor.sign_in(rig, page, "approver")
    await ann.go(path_of(hold))
    await ann.sees("If it did act, this does it a second time.")
    await expect(page.get_by_label("The result")).to_have_count(0)
    await ann.check("in-doubt")
    await ann.submit("It acted")
    await ann.sees(f"Confirmed by {ann.name}")

    await ann.go(path_of(await rig.hold()))
    await ann.type("paid", "yes")
    await ann.type("sku", "KETTLE")
    await ann.type("count", "1")
    await ann.press("Add to lines")
    await ann.type("sku", "CUP", page.get_by_role("group", name="lines 2"))
    await ann.type("count", "0", page.get_by_role("group", name="lines 2"))
    await ann.submit("It acted")
    await ann.sees("Not taken: “lines, item 2, count” has to be more than 0.")
    await ann.check("result-form")
    await ann.type("count", "2", page.get_by_role("group", name="lines 2"))
    await ann.submit("It acted")
    lines = [{"sku": "KETTLE", "count": 1}, {"sku": "CUP", "count": 2}]
    assert ((await rig.result()).data, rig.effects) == ({"paid": True, "lines": lines}, ["mail"])


async def test_with_no_worker_an_answer_is_kept_and_an_order_says_that_it_waits(rig, page):
    rig.write("agents: [{name: a}]\nflow: [{tool: human.ask, input: {question: Which order is it}}]")
    async with rig.client.worker(rig.folder):
        await rig.known()
        hold, other = [await rig.hold(await rig.start()) for _ in range(2)]
        ann = await Visitor.sign_in(rig, page)
        await ann.go(path_of(hold))
    unstarted = await rig.start()
    await ann.type("Your answer", "the blue one")

    async def answer():
        await ann.reach(page.get_by_role("button", name="Answer"))
        shows_progress = "it => (it.click(), it.form.ariaBusy == 'true' && it.matches('.pressed'))"
        async with page.expect_navigation(timeout=60_000):
            assert await page.get_by_role("button", name="Answer").evaluate(shows_progress)
        await ann.sees(f"Not taken: no worker serves the team {rig.name}.")
        await expect(page.get_by_label("Your answer")).to_have_value("the blue one")
        await ann.check("no-worker")

    async def give_orders():
        bo = Visitor(rig, await page.context.browser.new_page(), ann.served)
        await bo.go(f"/login?token={await ann.served.token('operator')}&next=/agents")
        await bo.submit(f"Freeze a of {rig.name}")
        await bo.sees(f"No worker serves {rig.name}. The order is recorded, and a is frozen when one starts.")
        await bo.go(f"/tasks/{other.trace_id}")
        await bo.submit("Cancel")
        await bo.sees("The cancel is recorded, and takes effect when one starts.", "waits for a worker")
        await bo.check("cancel-no-worker")
        await bo.go(f"/tasks?awaits=worker&team={rig.name}")
        await bo.sees("No worker has begun these", unstarted.id)

    await asyncio.gather(answer(), give_orders())
    async with rig.client.worker(rig.folder):
        await ann.submit("Answer")
        await unstarted.cancel()
        results = [await task.result() for task in rig.tasks]
    assert (results[0].data, results[1].status) == ("the blue one", "cancelled")


async def test_a_top_up_is_asked_for_in_plain_figures_and_shows_in_what_is_left(rig, model, page):
    model.always("a", Reply("Hello", tokens=(10, 10)))
    body = """
        budget: {daily: {usd: 0.000004}}
        llm: {provider: scripted, model: m, max_tokens: 100, price: {input: 0.01, output: 0.01}}
        flow: [{agent: a}]
    """
    hold = await rig.held(body, "Hi " * 1000)
    ann = await Visitor.sign_in(rig, page, "approver")
    await ann.go(path_of(hold))
    await ann.sees("of its daily $0.000004")
    await ann.check("budget")
    await ann.type("Add USD", "1")
    await ann.submit("Top up")
    await ann.sees(f"Topped up by {ann.name}", "has finished")
    await until(lambda: rig.rows("events", where="kind = 'top_up'"))
    await ann.go("/cost")
    await ann.sees(
        "$1.00 left of $1.00 with $1.00 topped up", within=page.locator(".budget", has_text=rig.name)
    )


async def test_a_rejections_reason_is_at_the_top_of_its_task(rig, page):
    hold = await rig.held(
        "flow: [{approval: Pay?}, {tool: refund, input: '{{ input }}'}]", {"order": "A", "amount": 1}, REFUND
    )
    ann = await Visitor.sign_in(rig, page, "approver")
    await ann.go(f"/?team={rig.name}")
    await until(lambda: rig.client.holds(team=rig.name))
    await ann.go(f"/?team={rig.name}&next=1")
    await ann.type("Note", "The parcel arrived.")
    await ann.submit('Reject refund(order="A", amount=1')
    await ann.sees("has finished")
    await ann.follow("See the task")
    await expect(page.get_by_text(f"Rejected by {ann.name}: The parcel arrived.")).to_be_in_viewport()
    await ann.check("rejected")
    assert hold.trace_id in page.url

"""An operator's and a developer's day, in a browser."""

import json
from datetime import UTC, datetime, timedelta

from playwright.async_api import expect
from rig import until
from visitor import Visitor

from retinue.embedded.clickhouse import ClickHouse
from retinue.embedded.home import Home
from retinue.testing import Call, Gate, HttpReply, Reply


async def test_a_running_tasks_page_updates_under_a_selection_or_says_why_it_cannot(alone, page):
    rig, tools = alone, "@tool(effect='read')\ndef slow(value): wait_for(value)"
    await rig.serve("flow: [{id: one, tool: slow}, {id: two, tool: slow, input: b}]", tools)
    ann, task, stale = await Visitor.sign_in(rig, page), await rig.start("a"), page.locator("#stale")
    await ann.go(f"/tasks/{task.id}")
    await ann.sees("one running")
    await page.get_by_role("heading", level=1).select_text()
    rig.release("a")
    await ann.sees("two running")
    assert await page.evaluate("getSelection().toString()") == task.id

    Home(rig.settings.home).stop(ClickHouse.name)
    await ann.sees("This page has not updated since", "ClickHouse", within=stale)
    await ann.check("stale")
    Home(rig.settings.home).ensure(ClickHouse())
    await expect(stale).to_be_hidden()
    await rig.client.revoke_token(ann.name)
    await ann.sees("You are signed out.", within=stale)
    rig.release("b")
    await task.result()


async def test_one_failed_item_among_115_comes_first_and_each_cost_says_what_it_leaves_out(rig, model, page):
    model.always("a", lambda it: HttpReply(400) if it.input == "108" else "fine")
    model.script("b", Reply("Summed up.", reports_usage=False))
    body = """
        llm: {provider: scripted, model: m, max_tokens: 100}
        agents: [{name: a, breaker: {errors: 50}}, {name: b, llm: {model: priced, price: {input: 1, output: 2}}}]
        flow: [{id: each, for_each: input, tolerate: 1, do: [{agent: a}]}, {agent: b}]
    """
    result = await rig.run(body, [str(n) for n in range(115)])
    ann = await Visitor.sign_in(rig, page, "viewer")
    await ann.go(f"/tasks/{result.trace_id}")
    await ann.sees("1 failed 114 success", within=page.locator("#flow"))
    await ann.sees("each[108]/a", within=page.locator("#failures"))
    await ann.sees("[108] failed", within=page.locator(".waterfall li").nth(1))
    await ann.sees("and 115 unpriced calls", "1 call estimated", within=page.locator("#figures"))
    await ann.check("many-items")
    await ann.go(await page.locator("#steps a[rel=next]").get_attribute("href"))
    await ann.sees("estimated", within=page.locator(".waterfall li").last)
    await ann.go(f"/tasks?team={rig.name}")
    await ann.sees("and 115 unpriced calls")


async def test_a_terminated_tasks_step_is_not_running(rig, page):
    hold = await rig.held("flow: [{approval: Go?}]")
    await until(lambda: rig.rows("holds"))
    await (await rig.temporal()).get_workflow_handle(hold.trace_id).terminate()
    ann = await Visitor.sign_in(rig, page)
    await ann.go(f"/tasks/{hold.trace_id}")
    await ann.sees("stopped", within=page.locator("#steps"))
    await ann.sees("stopped", within=page.locator("#flow"))
    await expect(ann.main).not_to_contain_text("running")
    await ann.check("terminated")


async def test_a_model_call_opens_to_its_prompt_and_a_subtask_names_its_worker(rig, model, page):
    model.script("lead", {"subtasks": [{"id": "s1", "worker": "clerk", "input": "Count them."}]}, "Merged.")
    model.script("clerk", Call("listing"), {"count": "many"}, {"count": 9000})
    body = """
        agents: [{name: lead}, {name: clerk, instructions: Be exact., tools: [listing], output_schema: {count: int}}]
        flow: [{supervisor: lead, workers: [clerk]}]
    """
    tools = """
        @tool(effect="read")
        def listing():
            "Lists the orders."
            return [{"order": n} for n in range(9000)]
    """
    result = await rig.run(body, "How many orders?", tools)
    ann = await Visitor.sign_in(rig, page, "viewer")
    await ann.go(f"/tasks/{result.trace_id}")
    await ann.sees("$0.0", within=page.locator(".waterfall li", has_text="s1 by clerk"))
    await ann.check("supervisor")
    await ann.follow("scripted:m", page.locator(".waterfall li", has_text="scripted:m").nth(2))
    await ann.sees(
        "The reply was refused:", '"count": "many"', "Be exact.", "Count them.", "Lists the orders."
    )
    await ann.unfold("listing")
    await ann.check("model-call")

    await ann.follow(result.trace_id)
    await ann.unfold("listing", page.locator("#tool_calls"))
    await ann.follow("Open the stored value")
    assert '{\n    "order": 8999\n  }' in await page.locator("pre").inner_text()
    stranger = await ann.served.token("viewer", tenants=["theirs"])
    assert (await ann.served.ask("GET", page.url.removeprefix(ann.served.url), stranger))[0] == 404
    model.script("lead", HttpReply(400))
    await (other := await rig.start(tenant="theirs")).result()
    path = page.url.removeprefix(ann.served.url).replace(result.trace_id, other.id)
    assert (await ann.served.ask("GET", path, stranger))[0] == 404


async def test_tasks_are_found_by_date_by_input_and_by_what_they_wait_for(rig, model, page):
    body = """
        agents: [{name: a}]
        flow:
          - {approval: Go?, when: input.way == 'person'}
          - {wait_for: shipped, when: input.way == 'signal'}
          - {agent: a, when: input.way == 'frozen'}
    """
    await rig.serve("on_failure: hold\n" + body.replace("\n        ", "\n"))
    await rig.known()
    await rig.client.freeze(rig.name, "a", by="bo")
    ids = {
        way: (await rig.start({"way": way, "text": f'The "Größe" of {way}'})).id
        for way in ("person", "signal", "frozen", "none")
    }

    async def all_wait():
        return len(await rig.rows("events", where="kind IN ('waiting', 'hold_opened', 'task_ended')")) == 4

    await until(all_wait)
    ann, today = await Visitor.sign_in(rig, page, "viewer"), datetime.now(UTC)

    async def found(label, text):
        await ann.go(f"/tasks?team={rig.name}")
        await ann.type(label, text)
        await ann.submit("Filter")
        return await page.locator("tbody th").all_inner_texts()

    assert await found("Waits for", "a person") == [ids["person"]]
    assert await found("Waits for", "a signal") == [ids["signal"]]
    assert await found("Waits for", "a frozen") == [ids["frozen"]]
    assert await found("Id or input", '"GRÖßE" of none') == [ids["none"]]
    assert await found("Id or input", "input") == []
    assert await found("To", f"{today - timedelta(days=2):%m%d%Y}") == []
    assert len(await found("From", f"{today - timedelta(days=1):%m%d%Y}")) == 4
    await ann.sees(f"{today:%Y-%m-}", "for a frozen agent or tool", "for a person")
    await ann.check("tasks")
    await ann.follow(ids["frozen"])
    await ann.sees("bo froze it")
    await ann.check("frozen")

    model.script("a", "Thawed.")
    await rig.client.release(rig.name, "a", by="bo")
    await ann.sees("Thawed.")
    assert await rig.client.tasks(team=rig.name, awaits="release") == []


async def test_a_signal_is_sent_and_a_task_undone_from_its_page(rig, page):
    tools = """
        @tool
        def void(cents: int): did(f"void {cents}")

        @tool(undo=void)
        def charge(cents: int): did(f"charge {cents}")

        async def main(context, input):
            await context.call("charge", cents=input)
            return await context.call("echo", value="charged")
    """
    body = """
        flow:
          - {id: pay, run: "tools.py:main", tools: [charge, echo]}
          - {wait_for: shipped, schema: {tracking: string}}
    """
    await rig.serve(body, tools)
    task, ann = await rig.start(900), await Visitor.sign_in(rig, page)
    await ann.go(f"/tasks/{task.id}")
    await ann.sees("charge(cents=900)", within=page.locator("#steps"))
    await ann.follow("Send shipped")
    await ann.type("tracking", "JD0002")
    await ann.check("signal")
    await ann.submit("Send shipped")
    await ann.sees("The task has taken the signal shipped.", '"tracking": "JD0002"')
    await ann.check("code-step")
    await ann.follow("Undo its writes")
    await ann.sees("void undoes it")
    await ann.check("undo-plan")
    await ann.submit("Undo 1 write")
    await ann.sees("undone charge", within=page.locator("#undos"))
    await ann.check("undone")
    assert rig.effects == ["charge 900", "void 900"]


async def test_a_team_is_tried_from_a_form_and_its_bad_answer_becomes_a_case(rig, model, page):
    model.script("a", Reply("The first half, and the second.", midway=(gate := Gate())))
    body = """
        description: Answers a customer's ticket.
        input_schema: {subject: string, priority: [low, high], "orders?": "list[int]", "manual?": document}
        flow: [{agent: a}]
    """
    await rig.serve(body)
    await rig.known()
    ann = await Visitor.sign_in(rig, page)
    await ann.go(f"/try?team={rig.name}")
    await ann.type("priority", "high")
    await ann.type("orders", "7\n8")
    await ann.submit("Run once")
    await ann.sees("Not started: fill in “subject”.")
    await ann.type("subject", "Where is my kettle?")
    await ann.check("try")
    await ann.submit("Run once")
    await ann.sees("The first half", within=page.locator("#streamed"))
    await ann.sees("a running", within=page.locator("#steps"))
    await ann.check("streaming")
    gate.open()
    await ann.unfold("Give feedback")
    await expect(page.locator(".answered")).to_have_text("Answer: The first half, and the second.")
    await ann.type("Note", "It names no date.")
    await ann.type("The right answer", "On Friday.")
    await ann.submit("Bad answer")
    await ann.sees("Your feedback is recorded.", "It names no date.")
    await ann.check("feedback")

    [row] = await rig.client.tasks(team=rig.name)
    rig.tasks.append(await rig.client.task(row["trace_id"]))
    await rig.cli("tasks", "--team", rig.name, "--feedback", "bad", "--export", "cases.jsonl")
    assert json.loads((rig.folder / "cases.jsonl").read_text()) == {
        "input": {"subject": "Where is my kettle?", "priority": "high", "orders": [7, 8]},
        "expected": "On Friday.",
        "note": "It names no date.",
        "trace_id": row["trace_id"],
    }

    model.script("a", "Read.")
    await ann.go(f"/try?team={rig.name}")
    await page.get_by_label("manual").set_input_files(
        {"name": "m.txt", "mimeType": "text/plain", "buffer": b"Descale it."}
    )
    await ann.submit("Run once")
    await ann.type("subject", "How?")
    await ann.type("priority", "low")
    await ann.submit("Run once")
    await ann.sees("Read.")
    assert "Descale it." in model.requests_of("a")[-1].text


async def test_a_chat_streams_beside_its_trace_and_a_round_is_rated(rig, model, page):
    model.script("a", "Hello, Ada.", Reply("Your kettle left on Monday.", midway=(gate := Gate())))
    await rig.serve("flow: [{agent: a}]")
    await rig.known()
    ann, bubbles = await Visitor.sign_in(rig, page), page.locator(".bubble p").locator("visible=true")
    await ann.go(f"/try?team={rig.name}")
    await ann.type("Input", "I am Ada.")
    await ann.submit("Start a chat")
    await ann.sees("Hello, Ada.", within=page.locator("#round-1"))
    await ann.type("Message", "Where is my kettle?")
    await ann.submit("Send")
    await ann.sees("Your kettle", within=page.locator("#streamed"))
    await ann.type("Message", "Thanks, half typed")
    gate.open()
    await ann.unfold("Give feedback on round 2")
    await expect(bubbles).to_have_text(
        ["I am Ada.", "Hello, Ada.", "Where is my kettle?", "Your kettle left on Monday."]
    )
    await expect(page.get_by_role("textbox", name="Message")).to_have_value("Thanks, half typed")
    await ann.check("chat")
    await ann.submit("Good answer")
    await ann.submit("End the conversation")
    await ann.sees("success", within=page.locator("#heading"))
    assert await rig.rows("feedback", "round, score, given_by") == [
        {"round": 2, "score": 1, "given_by": ann.name}
    ]

"""A function's calls are carried out, granted, approved, budgeted, undone and recorded like any step's."""

import pytest
from rig import until

from retinue.testing import Call, HttpReply, Reply

BOTH = pytest.mark.parametrize("where", ["simulator", pytest.param("real", marks=pytest.mark.services)])

SHOP = """
from pydantic import SecretStr
from retinue import AgentError

@tool
def void(order: str): did(f"void {order}")

@tool
def pay(order: str, amount: int = 5):
    if order == "none":
        raise ToolError("no such order")
    did(f"pay {order} {amount}")
    return {"paid": amount}

async def say(context, text, **more):
    reply = await context.openai().chat.completions.create(
        model=context.model, messages=[{"role": "user", "content": text}], **more
    )
    return reply.choices[0].message.content

async def main(context, input):
    did("top")
"""


def function(*lines):
    return SHOP + "".join(f"    {line}\n" for line in lines)


def step(keys="tools: [pay, echo]"):
    return f"flow: [{{run: 'tools.py:main', {keys}}}]"


@BOTH
async def test_a_function_asks_calls_and_requests_in_one_run_and_all_is_recorded(rig, model, where):
    model.script("main", "a draft")
    model.script("critic", "fine")
    code = function(
        "draft = await say(context, input)",
        "echoes = await asyncio.gather(*(context.call(echo, value=n) for n in range(3)))",
        "return [await context.ask('critic', draft), echoes, await context.call('pay', order='A')]",
    )
    ended = await rig.run(
        "agents: [{name: critic}]\n" + step("agents: critic, tools: [pay, echo]"), "hi", code
    )
    assert (ended.data, rig.effects) == (["fine", [0, 1, 2], {"paid": 5}], ["top", "pay A 5"])
    assert (ended.meta.tokens, ended.meta.warnings) == (model.tokens, [])
    assert await rig.column("model_calls", "agent") == ["main", "critic"]
    assert await rig.column("tool_calls", "tool") == ["echo"] * 3 + ["pay"]
    first = (await rig.client.prompts(rig.tasks[0].id))[0]
    assert (first["prompt"], first["reply"]) == ([{"role": "user", "text": "hi"}], "a draft")


async def test_what_is_not_granted_is_not_done(rig):
    code = function(
        "said = []",
        "for call in (context.call('void', order='A'), context.ask('a', 1), context.call(pay, order='B', amount=9)):",
        "    try: await call",
        "    except (ToolError, AgentError) as error: said.append(str(error))",
        "return said",
    )
    team = "agents: [{name: a}]\n" + step("tools: [{tool: pay, bind: {amount: 1}}]")
    void, agent, bound = (await rig.run(team, None, code)).data
    assert "not granted" in void and "may not ask `a`" in agent and "binds `amount`" in bound
    assert (rig.effects, await rig.column("tool_calls", "outcome")) == (["top"], ["denied"] * 2)


SWALLOWS = (
    "for _ in range(3):",
    "    try: {}",
    "    except BaseException: did('caught')",
    "try: await context.call(pay, order='after')",
    "finally: did('ended')",
)


def swallowing(line):
    return function(*(it.format(line) for it in SWALLOWS))


async def ends_with_no_payment(rig, status):
    ended = await rig.result()
    await until(lambda: "ended" in rig.effects)
    assert (ended.status, [it for it in rig.effects if it.startswith("pay")]) == (status, [])
    return ended


async def test_a_caught_exception_does_not_get_past_the_budget(rig, model):
    model.always("main", "ok")
    await rig.run("budget: {tokens: 120}\n" + step(), None, swallowing("await say(context, 'hi')"))
    assert (await ends_with_no_payment(rig, "failed")).error.code == "budget_exceeded"
    assert model.requests == []


@pytest.mark.parametrize("line", ["await context.approval('Go?')", "await context.call(void, order='A')"])
async def test_a_caught_exception_does_not_get_past_a_rejection(rig, line):
    hold = await rig.held(step("tools: [pay, {tool: void, approval: true}]"), None, swallowing(line))
    await rig.answer(hold, "reject")
    await ends_with_no_payment(rig, "rejected")
    assert await rig.column("holds", "kind") == ["approval"]


@BOTH
@pytest.mark.parametrize("line", ["await context.sleep('3d')", "await asyncio.sleep(500)"])
async def test_a_caught_exception_does_not_get_past_a_cancel(rig, line, where):
    await rig.serve(step(), function(f"try: {line}", "except BaseException: pass", *SWALLOWS[3:]))
    task = await rig.start()
    await until(task.waits if "context" in line else lambda: rig.effects)
    await task.cancel()
    await ends_with_no_payment(rig, "cancelled")


async def test_a_model_is_told_of_a_rejection_and_nobody_is_asked_twice(rig):
    code = function("[paying] = context.tools", "return [await paying('A'), await paying(order='A')]")
    await rig.answer(
        await rig.held(step("tools: [{tool: pay, approval: true}]"), None, code), "reject", note="no"
    )
    assert (await rig.result()).data == ["Denied: a person refused this call: no"] * 2
    assert (rig.effects, len(await rig.rows("holds"))) == (["top"], 1)


async def test_an_approver_may_correct_a_call(rig):
    code = function("return await context.tools[0]('A', 100)")
    hold = await rig.held(step("tools: [{tool: pay, approval: 'call.amount > 10'}]"), None, code)
    await rig.answer(hold, "approve", arguments={"amount": 7})
    assert "approver changed" in (await rig.result()).data
    assert rig.effects == ["top", "pay A 7"]


async def test_one_approval_covers_a_write_once(rig):
    code = function("await context.approval('Pay {{ 1 + 1 }}?')", *["await context.call(pay, order='A')"] * 2)
    first = await rig.held(step(), None, code)
    assert first.summary.startswith("Pay {{ 1 + 1 }}?") and "`main` may call pay" in first.summary
    await rig.answer(first, "approve")
    await until(lambda: len(rig.effects) == 2)
    assert "AGAIN" in (await rig.hold()).summary
    assert await until(lambda: rig.column("tool_calls", "hold_id")) == [first.hold_id]


async def test_an_approval_in_finally_promises_no_undo(rig):
    team = "flow: [{sleep: 1ms}]\nfinally: [{run: 'tools.py:main', tools: [pay]}]"
    code = function("await context.approval('Pay?')").replace("@tool\ndef pay", "@tool(undo=void)\ndef pay")
    hold = await rig.held(team, None, code)
    assert "It cannot be undone." in hold.summary


async def test_a_failed_function_has_its_writes_undone(rig):
    code = function("await context.call(pay, order='A')", "await context.call(pay, order='none')")
    ended = await rig.run(step("tools: [{tool: pay, undo: void}]"), None, code)
    assert (ended.error.code, rig.effects) == ("function_error", ["top", "pay A 5", "void A"])
    assert ended.error.message == "`main` failed: it raised ToolError: `pay` failed: no such order"


async def test_retry_runs_a_failed_function_again_and_repeats_only_the_call_that_failed(rig, model):
    model.script("main", HttpReply(400, "not today"), "now")
    code = function("await context.call(pay, order='A')", "return await say(context, 'hi')")
    hold = await rig.held(step(), None, code)
    assert hold.kind == "failure" and "BadRequestError" in hold.summary and "not today" in hold.summary
    await rig.answer(hold, "retry")
    ended = await rig.result()
    assert (ended.data, ended.meta.warnings, rig.effects) == ("now", [], ["top", "pay A 5", "top"])


async def test_retry_asks_again_for_a_reply_that_the_function_could_not_use(rig, model):
    model.script("main", "1", "two", "2")
    hold = await rig.held(step(), None, function("return [int(await say(context, it)) for it in 'ab']"))
    await rig.answer(hold, "retry")
    assert (await rig.result()).data == [1, 2]


async def test_retry_makes_the_call_that_caused_the_failure_again_though_others_followed(rig):
    flaky = '@tool\ndef flaky():\n    if not (HERE / "open").exists(): raise ToolError("closed")\n    return "done"\n'
    code = flaky + function(
        "try: return await context.call(flaky)", "finally: await context.call(pay, order='A')"
    )
    hold = await rig.held(step("tools: [flaky, pay]"), None, code)
    rig.release("open")
    await rig.answer(hold, "retry")
    ended = await rig.result()
    assert (ended.data, ended.meta.warnings, rig.effects) == ("done", [], ["top", "pay A 5", "top"])


@pytest.mark.parametrize("has_ended", [True, False])
async def test_a_write_that_the_function_timed_out_on_is_not_made_again_unasked(rig, has_ended):
    slow = '@tool\ndef slow():\n    did("slow")\n    wait_for("go")\n'
    code = slow + function(
        "first = asyncio.create_task(context.call(slow))",
        "await context.wait_for('begun')",
        "first.cancel()",
        "await context.wait_for('again')",
        "await context.call(slow)",
    )
    await rig.serve(step("tools: [slow]"), code)
    task = await rig.start()
    await until(lambda: "slow" in rig.effects)
    await task.signal("begun")
    await until(lambda: rig.rows("events", where="kind = 'waiting' AND facts LIKE '%again%'"))
    if has_ended:
        rig.release("go")
        await until(lambda: rig.rows("tool_calls"))
    await task.signal("again")
    hold = await rig.hold()
    rig.release("go")
    await rig.answer(hold, "reject")
    assert "AGAIN" in hold.summary and "which has written" in (await task.result()).meta.warnings[0]
    assert rig.effects.count("slow") == 1


async def test_an_approval_has_a_timeout_that_outlasts_the_session(rig):
    ended = await rig.run(step(), None, function("await context.approval('Go?', timeout='1h')"))
    assert (ended.status, ended.meta.latency_ms // 60_000) == ("rejected", 60)


async def test_a_function_that_catches_everything_in_a_loop_does_not_spin_once_it_is_closed(rig):
    code = function(
        "for _ in range(5000):", "    try: return await context.sleep('1h')", "    except: did('caught')"
    )
    assert (await rig.run(step(), None, code)).status == "success"
    assert rig.effects.count("caught") <= 101


async def test_a_person_may_give_the_result_of_a_failed_function(rig):
    await rig.answer(await rig.held(step(), None, function("raise SystemExit")), "resolve", data=[1])
    assert (await rig.result()).data == [1]


@pytest.mark.parametrize(
    ("keys", "line", "code", "said"),
    [
        ("max_calls: 5", "while True: await context.now()", "loop_limit", "within its 5 `max_calls`"),
        ("idle_timeout: 200ms", "await asyncio.sleep(60)", "timeout", "without using `context`"),
        ("id: f", "return object()", "invalid_output", "its result is not JSON"),
        ("tools: [echo]", "await context.call(echo, value=SecretStr('a'))", "function_error", "asterisks"),
        ("id: f", "raise asyncio.CancelledError", "function_error", "CancelledError"),
        ("tools: [echo]", "await context.call(echo, value=float('nan'))", "function_error", "cannot be sent"),
    ],
)
async def test_a_function_that_goes_wrong_fails_its_step_and_says_why(rig, keys, line, code, said):
    error = (await rig.run(step(keys), None, function(line))).error
    assert error.code == code and said in error.message


async def test_a_function_waits_for_days_and_for_signals_and_reads_one_clock(rig):
    code = function(
        "began = await context.now()",
        "await context.sleep('3d')",
        "try: await context.wait_for('late', timeout='1h')",
        "except TimeoutError: pass",
        "return [(await context.now() - began).days, await context.wait_for('shipped')]",
    )
    await rig.serve(step(), code)
    await (await rig.start()).signal("shipped", {"by": "air"})
    ended = await rig.result()
    assert (ended.data, ended.meta.warnings, rig.effects) == ([3, {"by": "air"}], [], ["top"] * 3)


@pytest.mark.services
async def test_a_branch_goes_on_while_another_waits_for_a_person(rig):
    code = function(
        "async def branch():",
        "    await asyncio.to_thread(wait_for, 'go')",
        "    await context.call(pay, order='beside')",
        "await asyncio.gather(context.approval('Go?'), branch())",
    )
    hold = await rig.held(step(), None, code)
    [task] = rig.tasks
    await until(lambda: is_idle(task))
    assert not (
        await (await rig.temporal()).get_workflow_handle(task.id).describe()
    ).raw_description.pending_activities
    rig.release("go")
    await until(lambda: "pay beside 5" in rig.effects)
    await rig.answer(hold, "approve")
    assert ((await task.result()).status, rig.effects.count("top")) == ("success", 1)


async def is_idle(task):
    return not await task.is_busy()


async def test_a_call_that_the_function_gives_up_is_withdrawn(rig):
    code = function(
        "paying = asyncio.create_task(context.call(pay, order='A'))",
        "await context.wait_for('enough')",
        "paying.cancel()",
        "await context.wait_for('over')",
    )
    await rig.held(step("tools: [{tool: pay, approval: true}]"), None, code)
    [task] = rig.tasks
    await task.signal("enough")
    await until(lambda: rig.rows("holds", where="decision = 'cancelled'"))
    await task.signal("over")
    assert (await task.result()).status == "success" and "pay A 5" not in rig.effects


async def test_a_read_that_starts_beside_a_write_does_not_lose_that_writes_late_outcome(rig):
    slow = '@tool(timeout="300ms")\ndef slow(): return wait_for("go") or "late"\n'
    code = slow + function("return await asyncio.gather(context.call(echo, value=1), context.call(slow))")
    assert (await rig.held(step("tools: [echo, slow]"), None, code)).kind == "in_doubt"
    rig.release("go")
    assert (await rig.result()).data == [1, "late"]


async def test_the_write_of_an_agent_that_then_failed_is_not_repeated(rig, model):
    model.script("a", Call("pay", order="A"), HttpReply(400, "no"), Call("pay", order="A"), "done")
    code = function("try: await context.ask('a', 1)", "except AgentError: return await context.ask('a', 2)")
    ended = await rig.run("agents: [{name: a, tools: [pay]}]\n" + step("agents: [a]"), None, code)
    assert (ended.data, rig.effects) == ("done", ["top", "pay A 5"])


async def test_many_calls_at_once_with_large_values_pass_through_continue_as_new(restless):
    code = function(
        "sizes = [60_000] * 20 + [200_000] + [1] * 100",
        "echoes = await asyncio.gather(*(context.call(echo, value=str(n) * size) for n, size in enumerate(sizes)))",
        "await context.sleep('1h')",
        "return all(echo == str(n) * size for echo, (n, size) in zip(echoes, enumerate(sizes)))",
    )
    ended = await restless.run(step(), None, code)
    assert (ended.data, ended.meta.warnings, restless.effects) == (True, [], ["top", "top"])
    assert len(await restless.rows("tool_calls", "tool")) == 121
    assert await restless.runs(restless.tasks[0].id) > 2


@pytest.mark.slow
async def test_a_healthy_function_runs_once_and_its_history_grows_linearly(rig, model):
    model.always("main", Reply("word " * 20))
    code = function(
        "messages, client = [], context.openai()",
        "for n in range(input):",
        "    messages.append({'role': 'user', 'content': f'{n} ' + await context.call(echo, value='x' * 300)})",
        "    reply = await client.chat.completions.create(model=context.model, messages=messages)",
        "    messages.append({'role': 'assistant', 'content': reply.choices[0].message.content})",
    )
    await rig.serve("budget: {tokens: 100000000}\n" + step(), code)
    sizes = []
    for rounds in (30, 120):
        task = await rig.start(rounds)
        assert (await task.result()).status == "success"
        runs = [run for run in rig.simulation.server.runs.values() if run.id == task.id]
        sizes.append(sum(run.history.size_bytes for run in runs))
    assert rig.effects == ["top"] * 2 and sizes[1] < 5 * sizes[0]
    assert len((await rig.client.prompts(task.id))[-1]["prompt"]) == 239


async def test_in_a_conversation_a_function_has_the_earlier_messages(rig):
    await rig.serve(
        step(), function("return [input, [it['content'] for it in context.history]] if input == 'b' else 'A'")
    )
    chat = await rig.client.converse(rig.name)
    assert [(await chat.say(it)).data for it in "ab"] == ["A", ["b", ["a", "A"]]]
    await chat.end()


async def test_a_dry_run_writes_nothing_and_a_fork_asks_before_it_writes_again(rig):
    await rig.serve(step(), function("await context.call(pay, order='A')"))
    for trial in ("dry", None):
        assert (await (await rig.start(trial=trial)).result()).status == "success"
    rig.tasks.append(await rig.client.fork(rig.tasks[-1].id, "main"))
    assert "This is a fork" in (await rig.hold()).summary
    assert rig.effects.count("pay A 5") == 1

"""A task waits for signals and for time, and holds nothing meanwhile."""

import asyncio

import pytest
from rig import until

from retinue import RetinueError
from retinue.testing import Call

DAY_MS = 86_400_000
SHIPPED = "{wait_for: shipped, key: input, schema: {tracking: string}, timeout: 3d}"
BOTH = pytest.mark.parametrize("where", ["simulator", pytest.param("real", marks=pytest.mark.services)])


async def waiting(rig, input="A-1", **options):
    task = await rig.start(input, **options)
    await until(task.waits)
    return task


@BOTH
async def test_a_waiting_task_is_listed_and_takes_only_data_that_fits(rig, where):
    await rig.serve(f"flow: [{SHIPPED}]")
    task = await waiting(rig)
    assert ((await task.status()).state, await task.holds()) == ("waiting", [])
    [listed] = await until(lambda: rig.rows("tasks", "waits_for", "status = 'waiting'"))
    assert listed["waits_for"][0].startswith("the signal `shipped` with the key `A-1`, until 20")
    with pytest.raises(RetinueError, match="'tracking' is a required property"):
        await task.signal("shipped", {})
    with pytest.raises(RetinueError, match="did you mean `shipped`"):
        await task.signal("shiped", {})
    await task.signal("shipped", {"tracking": "T", "more": 1})
    assert (await task.result()).data == {"tracking": "T", "more": 1}
    assert await rig.rows("tasks", "status, waits_for") == [{"status": "success", "waits_for": []}]
    assert (await task.signal("shipped", {"tracking": "T", "more": 1})).duplicate
    with pytest.raises(RetinueError, match="has ended"):
        await task.signal("shipped", {"tracking": "T"})


async def test_early_signals_are_kept_in_order_and_a_repeat_is_taken_once(restless):
    steps = "[{sleep: 1h}, {for_each: 'range(4)', concurrency: 1, do: [{wait_for: tick}, {tool: echo}]}]"
    await restless.serve(f"flow: {steps}")
    task = await restless.start()
    sent = [(1, None), (1, None), (1, "a"), (1, "a"), (None, None), (False, None), (3, None)]
    receipts = [await task.signal("tick", data, id=id) for data, id in sent]
    assert [it.duplicate for it in receipts] == [False, True, False, True, False, False, False]
    with pytest.raises(RetinueError, match="send the signal without one"):
        await task.signal("tick", key="A-1")
    with pytest.raises(RetinueError, match="came before with other data"):
        await task.signal("tick", 2, id="a")
    envelope = await task.result()
    assert envelope.data == [1, 1, True, False]
    assert envelope.meta.warnings == ["the signal `tick` came, and no step took it"]


async def test_a_timeout_fails_the_task_unless_the_flow_branches_on_it(rig):
    late = (
        "{wait_for: paid, timeout: 2d, on_timeout: continue}, {tool: echo, when: paid is none, input: late}"
    )
    envelope = await rig.run(f"flow: [{late}, {SHIPPED}]", "A-1")
    assert (envelope.error.code, envelope.meta.latency_ms // DAY_MS) == ("timeout", 5)
    assert await rig.column("tool_calls", "result") == ['"late"']


async def test_a_sleep_passes_its_input_on_and_a_time_needs_its_zone(rig):
    await rig.serve("flow: [{sleep: 2d}, {sleep: {until: '{{ input }}'}}]")
    past, vague = [await (await rig.start(it)).result() for it in ("2001-01-01T00:00Z", "2030-01-01 09:00")]
    assert (past.data, past.meta.latency_ms // DAY_MS) == ("2001-01-01T00:00Z", 2)
    assert "has no time zone" in vague.error.message


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
async def test_a_cancel_or_the_deadline_ends_a_wait_even_in_finally(rig, ending):
    await rig.serve("deadline: 1d\nflow: [{wait_for: never, key: input}]\nfinally: [{wait_for: nor}]")
    task = await waiting(rig)
    if ending == "cancelled":
        await task.cancel()
    assert (await task.result()).status == ending
    assert (await rig.client.publish("never", 1, key="A-1")).receipts[0].outcome == "kept"


@BOTH
async def test_a_plain_client_signals_by_name_or_by_update(rig, where):
    await rig.serve(
        "flow: [{wait_for: one, schema: int}, {wait_for: two}]\noutput: ['{{ one }}', '{{ two }}']"
    )
    task = await waiting(rig)
    handle = (await rig.temporal()).get_workflow_handle(task.id)
    assert await handle.execute_update("signal", {"name": "two", "data": "b"}) == {"duplicate": False}
    await handle.signal("one", "text")
    await handle.signal("one", 1)
    envelope = await task.result()
    assert (envelope.data, envelope.meta.warnings[0][:40]) == (
        [1, "b"],
        "a signal was refused: the data of `one` ",
    )


@BOTH
async def test_the_bus_reaches_a_task_by_its_key_whichever_comes_first(rig, where):
    await rig.serve(f"flow: [{SHIPPED}]")

    async def publish(data, key, **options):
        sent = await rig.client.publish("shipped", data, key=key, **{"tenant": rig.name} | options)
        return [it.outcome for it in sent.receipts] + ["again"] * sent.duplicate

    assert await publish({"tracking": "early"}, "1001") == ["kept"]
    assert (await (await rig.start(1001, tenant=rig.name)).result()).data == {"tracking": "early"}
    task = await waiting(rig, 1001, tenant=rig.name)
    assert await publish({"tracking": "early"}, 1001) == ["kept", "again"]
    assert await publish({"tracking": "theirs"}, 1001, tenant=f"not {rig.name}") == ["kept"]
    assert await publish({"tracking": 5}, 1001) == ["refused"]
    assert await publish({"tracking": "T"}, 1001) == ["delivered"]
    assert (await task.result()).data == {"tracking": "T"}


async def test_a_team_signals_another_by_key_and_a_mailbox_ends_with_its_last_message(rig):
    await rig.serve(
        "flow: [{publish: shipped, key: input, input: {tracking: T}}, {wait_for: shipped, key: input}]"
    )
    assert (await (await rig.start("A-1")).result()).data == {"tracking": "T"}
    await rig.client.publish("shipped", 1, key="nobody")
    await asyncio.sleep(8 * 86400)
    runs = rig.simulation.server.runs.values()
    assert {run.is_running for run in runs if run.start.workflow_type == "Mailbox"} == {False}


@BOTH
async def test_a_signal_reaches_the_sub_team_that_waits_for_it(rig, where):
    rig.write_other("below/deepest", f"flow: [{SHIPPED}]")
    rig.write_other("below", "flow: [{team: deepest/}]")
    await rig.serve("flow: [{for_each: input, do: {team: below/}}]")
    task = await rig.start([f"{rig.name}-{it}" for it in "abc"])
    await task.signal("shipped", {"tracking": "B"}, key=f"{rig.name}-b")
    await rig.client.publish("shipped", {"tracking": "C"}, key=f"{rig.name}-c")

    async def only_a_waits():
        return [wait.key for wait in await task.waits()] == [f"{rig.name}-a"]

    await until(only_a_waits)
    await task.signal("shipped", {"tracking": "A"})
    envelope = await task.result()
    assert ([it["tracking"] for it in envelope.data], envelope.meta.warnings) == (["A", "B", "C"], [])


@pytest.mark.parametrize("are_early", [False, True])
@pytest.mark.parametrize("at_once", [1, 4])
async def test_sub_teams_take_each_message_of_one_key_once(rig, are_early, at_once):
    rig.write_other("below", "flow: [{wait_for: tick, key: input, timeout: 1h, on_timeout: continue}]")
    await rig.serve(
        f"flow: [{{for_each: 'range(4)', concurrency: {at_once}, do: {{team: below/, input: K}}}}]"
    )
    task = None if are_early else await waiting(rig)
    await asyncio.gather(*(rig.client.publish("tick", n, key="K", id=f"event-{n}") for n in (1, 2, 3)))
    task = task or await rig.start()
    await asyncio.sleep(60)
    assert (await task.signal("tick", 1, key="K", id="event-1")).duplicate
    assert sorted((await task.result()).data, key=str) == [1, 2, 3, None]


async def test_a_kept_message_goes_to_one_task(rig):
    await rig.serve("flow: [{wait_for: tick, key: input, timeout: 1h, on_timeout: continue}]")
    await rig.client.publish("tick", 1, key="K")
    tasks = await asyncio.gather(rig.start("K"), rig.start("K"))
    assert {(await task.result()).data for task in tasks} == {1, None}


@pytest.mark.parametrize("step", ["{wait_for: go}", "{team: below/}"])
async def test_a_waiting_task_holds_no_lease(rig, model, step):
    model.always("a", "ok")
    rig.write_other("below", "flow: [{agent: a}, {wait_for: go}]")
    await rig.serve(f"budget: {{daily: {{tokens: 400}}}}\nflow: [{{agent: a}}, {step}]")
    for _ in range(3):
        await waiting(rig)
    for task in rig.tasks:
        await task.signal("go")
    assert [(await task.result()).data for task in rig.tasks] == [True] * 3


async def test_an_agent_waits_within_its_cap(rig, model):
    calls = [Call("task_sleep", duration=it) for it in ("2d", "1d", "1d", "1d", "1d")]
    model.script("a", *calls, Call("task_wait_for", signal="go"), Call("task_wait_for", signal="go"), "done")
    grants = "[{tool: task.sleep, max: 1d}, {tool: task.wait_for, max: 1d}]"
    await rig.serve(f"agents: [{{name: a, tools: {grants}}}]\nflow: [{{agent: a}}]")
    task = await rig.start("x")
    await task.signal("go", {"n": 1})
    envelope = await task.result()
    told = [it["content"] for it in model.requests[-1].body["messages"] if it["role"] == "tool"]
    assert "at most 86,400 seconds" in told[0]
    assert ('"data":{"n":1}' in told[-2], '"timed_out":true' in told[-1]) == (True, True)
    assert (envelope.data, envelope.meta.latency_ms // DAY_MS) == ("done", 5)


async def test_a_trial_waits_for_nothing(rig):
    envelope = await rig.run(f"flow: [{{sleep: 1d}}, {SHIPPED}]", "A-1", trial="dry")
    assert ("a trial waits for no signal" in envelope.error.message, envelope.meta.latency_ms < 60_000) == (
        True,
        True,
    )


async def test_a_signals_secrets_stay_out_of_the_ledger(rig):
    step = "{wait_for: paid, key: input.iban, schema: {card: string, value: int}}"
    await rig.serve(f"sensitive: [paid.card, input.iban]\nflow: [{step}, {{tool: echo}}]")
    task = await waiting(rig, {"iban": "DE0212030000"})
    await task.signal("paid", {"card": "4111111111111111", "value": 1}, key="DE0212030000")
    await task.result()
    ledger = str(await rig.rows("events", "facts, payload"))
    assert ("41111111" in ledger, "DE0212" in ledger) == (False, False)


async def test_a_repeat_can_keep_its_last_result(rig):
    loop = (
        "{repeat: {tool: echo, input: '{{ previous + 1 }}'}, until: previous > 9, max: 2, on_max: continue}"
    )
    envelope = await rig.run(f"flow: [{loop}]", 0)
    assert (envelope.data, envelope.meta.warnings[0].endswith("its last result is kept")) == (2, True)


@pytest.mark.parametrize(
    ("team", "problem"),
    [
        ("flow: [{wait_for: end}]", "the engine has a signal `end`"),
        ("flow: [{wait_for: x, on_timeout: continue}]", "has no `timeout`"),
        ("flow: [{wait_for: x, schema: {n: int}}, {tool: echo, input: '{{ x.m }}'}]", "`m`"),
        ("flow: [{sleep: soon}]", "not a duration"),
        ("flow: [{sleep: {until: '2030-01-01 09:00'}}]", "has no time zone"),
        ("flow: [{tool: task.sleep}]", "is for agents"),
        ("agents: [{name: a, tools: [task.sleep]}]\nflow: [{agent: a}]", "how long a wait may be"),
    ],
)
async def test_check_refuses_a_wait_that_cannot_work(rig, team, problem):
    with pytest.raises(RetinueError, match=problem):
        rig.client.load(rig.write(team))


@pytest.mark.services
async def test_the_command_says_that_nobody_waits_for_a_message_that_is_kept(rig):
    await rig.serve(f"flow: [{SHIPPED}]")
    sent = await rig.cli("publish", "shiped", "{}", "--key", rig.name)
    assert "No task waits for `shiped`" in sent.stderr
    assert "has_secrets" not in sent.stdout

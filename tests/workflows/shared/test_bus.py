"""Messages, routes, `cancel_on`, `exclusive` and schedules."""

import asyncio
from collections import Counter

import orjson
import pytest
from rig import until
from temporalio.client import WorkflowExecutionStatus

from retinue import RetinueError
from retinue.schemas.bus import Route, matches

MARK = "@tool(effect='read')\ndef mark(what): return did(what)"


def listener(rig, name, subscribe, flow=None):
    """Topics start with the test's own name, since all tests share one bus."""
    flow = flow or f"[{{tool: mark, input: {name}}}]"
    return rig.write_other(name, f"subscribe: {subscribe}\nflow: {flow}".replace("T.", f"{rig.name}."), MARK)


async def serve(rig, *names):
    await rig.enter_async_context(rig.client.worker(*(rig.folder / name for name in names)))


async def outcomes(rig, topic, message=None, **options):
    sent = await rig.client.publish(f"{rig.name}.{topic}", message, **options)
    return {it.receiver.removeprefix(f"{rig.name}-"): it.outcome for it in sent.receipts}


async def deliveries(rig, columns):
    query = f"SELECT ({columns}) AS it FROM deliveries WHERE startsWith(topic, {{t:String}}) ORDER BY at, seq"
    return [row["it"] for row in await rig.client.sql(query, {"t": rig.name})]


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [("a.b", ["a.b"]), ("a.*", ["a.b"]), ("a.**", ["a.b", "a.b.c"]), ("*.b.*", ["a.b.c"]), ("*", ["a"])],
)
def test_wildcards(pattern, matched):
    assert [topic for topic in ["a", "a.b", "a.b.c", "ab.bc"] if matches(pattern, topic)] == matched


def test_weights_share_messages_out():
    route = Route(weights={"old": 90, "new": 10, "muted": 0}, by="ann")
    picks = Counter(route.pick(str(n)) for n in range(10_000))
    assert (set(picks), 900 < picks["new"] < 1100) == ({"old", "new"}, True)


@pytest.mark.services
async def test_each_subscriber_starts_once_and_the_ledger_shows_who_got_what(rig):
    wide = listener(rig, "wide", "[T.alert.**, T.alert.*]")
    listener(rig, "picky", "[{topic: T.alert.disk, when: message.level > 2}]")
    await serve(rig, "wide", "picky")
    assert await outcomes(rig, "alert.disk", {"level": 3}, id=rig.name) == {
        "picky": "started",
        "wide": "started",
    }
    again = await rig.client.publish(f"{rig.name}.alert.disk", {"level": 3}, id=rig.name)
    assert (again.duplicate, again.receipts[1].receiver_trace_id) == (True, f"{wide}:{rig.name}")
    assert not (await rig.client.publish(f"{rig.name}.other", id=rig.name, tenant="acme")).duplicate
    assert await outcomes(rig, "alert.disk", "no fields") == {"picky": "filtered", "wide": "started"}
    assert await outcomes(rig, "other", {"lost": True}) == {"": "unmatched"}
    assert await outcomes(rig, "alert.disk", deadline="1ms") == {"": "expired"}
    await until(lambda: len(rig.effects) == 3)
    assert Counter(rig.effects) == {"wide": 2, "picky": 1}
    assert ["unmatched", '{"lost":true}'] in await deliveries(rig, "outcome, message")


async def test_a_step_publishes_with_its_header(rig):
    other = listener(rig, "sub", "T.order.paid", "[{tool: echo, input: {value: '{{ [input, header] }}'}}]")
    await serve(rig, "sub")
    step = f"publish: {rig.name}.order.paid, kind: request, context: ['order/{{{{ input }}}}'], deadline: 1h"
    envelope = await rig.run(f"flow: [{{{step}}}]", 7, tenant="acme")
    [[_, subscriber]] = await until(lambda: deliveries(rig, "trace_id, receiver_trace_id"))
    payload, header = (await (await rig.client.task(subscriber)).result()).data
    assert (payload, bool(header.pop("deadline"))) == (7, True)
    assert header == envelope.data | {
        "sender": rig.name,
        "receiver": other,
        "kind": "request",
        "context": ["order/7"],
        "trace_id": envelope.trace_id,
        "trail": [],
        "attempt": 1,
    }
    assert await rig.column("tasks", "tenant") == ["acme", "acme"]
    assert await until(lambda: deliveries(rig, "trace_id, receiver_trace_id")) == [
        [envelope.trace_id, subscriber]
    ]


@pytest.mark.services
async def test_teams_that_set_each_other_off_meet_the_hop_limit(rig):
    listener(rig, "ping", "T.ping", "[{publish: T.pong}]")
    listener(rig, "pong", "T.pong", "[{publish: T.ping}]")
    checked = await rig.cli("check", "ping", "pong")
    assert (checked.returncode, "messages can go round in a cycle" in checked.stderr) == (0, True)
    await serve(rig, "ping", "pong")
    await outcomes(rig, "ping")
    assert await until(lambda: rig.column("tasks", "error_code", "status = 'failed'")) == ["loop_limit"]
    assert len(await rig.rows("tasks")) == 10


@pytest.mark.services
async def test_a_route_changed_while_workers_run_takes_effect(rig):
    old, new = listener(rig, "old", "[{topic: T.job, when: message}]"), listener(rig, "new", "[]")
    topic = f"{rig.name}.job"
    await serve(rig, "old", "new")
    assert await outcomes(rig, "job", 1) == {"old": "started"}

    listed = orjson.loads((await rig.cli("routes", "set", topic, f"{old}=1", f"{new}=1", "--json")).stdout)
    assert [(row["team"], row["share"]) for row in listed if row["topic"] == topic] == [
        (new, 0.5),
        (old, 0.5),
    ]
    split = [await outcomes(rig, "job", 1) for _ in range(24)]
    assert {tuple(it.values()) for it in split} == {("started", "muted"), ("muted", "started")}

    await rig.client.set_route(topic, {new: 100})
    await rig.client.set_route(f"{rig.name}.*", {old: 1, new: 0})
    assert await outcomes(rig, "job", 1) == {"new": "started", "old": "muted"}
    await rig.client.set_route(topic, {old: 1})
    assert (await outcomes(rig, "job", 0))["old"] == "filtered"
    await rig.client.remove_route(topic)
    await rig.client.remove_route(f"{rig.name}.*")
    assert await outcomes(rig, "job", 1) == {"old": "started"}
    await rig.client.forget_subscriptions(old)
    assert await outcomes(rig, "job", 1) == {"": "unmatched"}


async def test_a_worker_killed_during_a_broadcast_leaves_each_subscriber_started_once(alone):
    rig, names = alone, [f"s{n}" for n in range(8)]
    teams = [listener(rig, name, "T.news") for name in names]
    log = rig.folder / "worker.log"
    await rig.temporal()
    worker = rig.spawn("worker", *(rig.folder / name for name in names), stderr=log.open("w"))
    await until(lambda: "Serving" in log.read_text())
    # As a deployed client, it brings no worker of its own.
    address = (await rig.temporal()).service_client.config.target_host
    publishing = asyncio.create_task(
        rig.cli("publish", f"{rig.name}.news", "--id", "m", TEMPORAL_ADDRESS=address)
    )
    async with asyncio.timeout(60):
        while not await rig.client.has_task(f"{teams[0]}:m"):
            pass
    worker.kill()
    assert not await rig.client.has_task(f"{teams[-1]}:m")

    await serve(rig, *names)
    await publishing
    await until(lambda: deliveries(rig, "receiver"))
    for team in teams:
        assert (await (await rig.client.task(f"{team}:m")).result()).status == "success"
    assert await deliveries(rig, "receiver") == teams
    assert sorted(await rig.column("tasks", "team")) == teams


async def test_a_message_cancels_only_the_running_work_that_it_is_about(rig):
    rule = f"cancel_on: [{{topic: {rig.name}.resolved, when: message.host == input.host}}]\n"
    await rig.serve(
        rule + "flow: [{approval: Go}]\nfinally: [{tool: mark, input: '{{ outcome.status }}'}]", MARK
    )
    starts = [("a", "default"), ("b", "default"), ("a", "acme")]
    hit, *spared = [await rig.start({"host": host}, tenant=tenant) for host, tenant in starts]
    await outcomes(rig, "resolved", {"host": "a"})
    assert ((await hit.result()).status, rig.effects) == ("cancelled", ["cancelled"])
    assert (
        await (await rig.temporal()).get_workflow_handle(hit.id).describe()
    ).status == WorkflowExecutionStatus.CANCELED
    assert [(await rig.hold(task)).kind for task in spared] == ["approval"] * 2
    assert ["cancelled", hit.id] in await deliveries(rig, "outcome, receiver_trace_id")


@pytest.mark.services
async def test_exclusive_keeps_two_tasks_off_one_host_in_order_even_if_one_is_terminated(rig):
    await rig.serve(
        "exclusive: input.host\nflow: [{tool: mark, input: '{{ input.n }}'}, {approval: Go}]", MARK
    )

    async def queued(n):
        task = await rig.client.start(rig.name, {"host": "a", "n": n})
        await until(lambda: rig.rows("events", where=f"kind = 'waiting' AND trace_id = '{task.id}'"))
        return task

    first = await rig.hold(await rig.start({"host": "a", "n": 1}))
    cancelled, terminated, last = await queued(2), await queued(3), await queued(4)
    await rig.hold(await rig.start({"host": "b", "n": 5}))
    await cancelled.cancel()
    assert ((await cancelled.result()).status, rig.effects) == ("cancelled", ["1", "5"])
    await rig.answer(first, "approve")
    await rig.hold(terminated)
    assert rig.effects == ["1", "5", "3"]
    await (await rig.temporal()).get_workflow_handle(terminated.id).terminate()
    await rig.answer(await rig.hold(last), "approve")
    assert ((await last.result()).status, rig.effects) == ("success", ["1", "5", "3", "4"])


@pytest.mark.services
async def test_a_schedule_starts_tasks_that_never_overlap(rig):
    await rig.serve("flow: [{tool: mark}, {approval: Go}]", MARK)
    assert (await rig.cli("schedule", "add", ".", "tick", "--every", "1s")).returncode == 0
    schedule = (await rig.temporal()).get_schedule_handle(rig.name)

    async def has_skipped():
        return (await schedule.describe()).info.num_actions_skipped_overlap >= 2

    await until(has_skipped)
    assert rig.effects == ["tick"]
    [hold] = await until(lambda: rig.client.holds(team=rig.name))
    await rig.answer(hold, "approve")
    await until(lambda: len(rig.effects) == 2)
    [row] = [row for row in await rig.client.schedules() if row["id"] == rig.name]
    assert (row["team"], row["when"]) == (rig.name, "every 1s")
    await rig.client.change_schedule(rig.name, "remove")

    for options, said in [
        ({"cron": "61 * * * *"}, "Minute"),
        ({}, "either"),
        ({"every": "soon"}, "not a duration"),
    ]:
        with pytest.raises(RetinueError, match=said):
            await rig.client.schedule(rig.name, **options)
    with pytest.raises(RetinueError, match="there is no schedule"):
        await rig.client.change_schedule(rig.name, "pause")

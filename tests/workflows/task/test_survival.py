"""Real processes are killed with SIGKILL here."""

import os
import signal

import pytest
from rig import until

from retinue.embedded.clickhouse import ClickHouse
from retinue.embedded.temporal import Temporal
from retinue.testing import Call, Gate, Reply

pytestmark = pytest.mark.services

PAY = """
@tool
def pay():
    did("pay")
    return "paid"

@tool
def pay_slowly():
    did("pay")
    wait_for("go")
"""


def kill(rig, service):
    os.kill(rig.client.services.home.record(service.name).pid, signal.SIGKILL)
    return until(lambda: not rig.client.services.home.record(service.name).pid)


async def test_a_new_worker_finishes_a_task_on_its_own_definition_and_repeats_nothing(rig, model):
    gate = Gate()
    model.script("a", Reply(calls=[Call("pay")], reasoning="I should pay."), Reply(gate=gate), "done")
    team = "agents: [{name: a, retries: 0, tools: [pay]}]\nflow: [{agent: a}]\noutput: old {{ a }}"
    rig.write(team, PAY)
    worker = rig.spawn_worker()
    task = await rig.start()
    await until(lambda: gate.waiting)
    worker.kill()
    rig.write(team.replace("old", "new"), PAY)
    rig.spawn_worker()

    assert (await task.result()).data == "old done"
    assert rig.effects == ["pay"]
    assert model.requests[2].body["messages"] == model.requests[1].body["messages"]
    assert model.requests[2].body["messages"][2]["reasoning_content"] == "I should pay."
    rows = await rig.rows("model_calls")
    assert [(row["outcome"], row["estimated"]) for row in rows] == [
        ("ok", False),
        ("lost", True),
        ("ok", False),
    ]
    lost_input = -(-len(model.requests[1].text) // 4)
    assert rows[0]["input_tokens"] + rows[2]["input_tokens"] == model.input_tokens - lost_input
    assert rows[1]["input_tokens"] >= lost_input


async def test_a_write_whose_worker_is_killed_acts_once_and_is_in_doubt(rig):
    rig.write("flow: [{tool: pay_slowly}]", PAY)
    worker = rig.spawn_worker()
    task = await rig.start()
    await until(lambda: rig.effects)
    worker.kill()
    rig.release("go")
    rig.spawn_worker()
    hold = await rig.hold(task)
    await rig.answer(hold, "resolve", data="it was paid")
    assert (hold.kind, (await task.result()).data, rig.effects) == ("in_doubt", "it was paid", ["pay"])


async def test_a_worker_that_is_told_to_stop_finishes_its_write(rig):
    rig.write("flow: [{tool: pay_slowly}]", PAY)
    worker = rig.spawn("worker", rig.folder, stderr=(rig.folder / "log").open("w"))
    task = await rig.start()
    await until(lambda: rig.effects)
    worker.terminate()
    await until(lambda: "Stopping" in (rig.folder / "log").read_text())
    rig.release("go")
    await until(lambda: worker.poll() == 0)
    rig.spawn_worker()
    assert ((await task.result()).status, rig.effects) == ("success", ["pay"])


async def test_clickhouse_killed_mid_task_loses_and_doubles_nothing(alone, model):
    gate = Gate()
    model.script("a", "one", Reply("two", gate=gate), "three")
    alone.write("flow: [{agent: a}, {agent: a}, {agent: a}]")
    worker = alone.spawn_worker()
    task = await alone.start()
    await until(lambda: gate.waiting)
    await kill(alone, ClickHouse)
    gate.open()
    assert (await task.result()).data == "three"

    worker.kill()
    assert (await alone.cli("up")).returncode == 0
    alone.spawn_worker()
    await until(lambda: alone.rows("tasks", where="status = 'success'"))
    await alone.audit()
    assert await alone.column("events", "seq") == list(range(1, 12))
    assert await alone.column("tasks", "input_tokens + output_tokens") == [model.tokens]


async def test_a_large_result_waits_out_an_outage_and_its_tool_runs_once(alone):
    tools = '@tool\ndef large():\n    did("ran"), wait_for("go"), did("returning")\n    return "x" * 200_000'
    await alone.serve('flow: [{tool: large}]\noutput: "{{ previous | length }}"', tools)
    task = await alone.start()
    await until(lambda: alone.effects)
    await kill(alone, ClickHouse)
    alone.release("go")
    await until(lambda: len(alone.effects) == 2)
    await alone.cli("up")
    assert (await task.result()).data == 200_000
    assert alone.effects == ["ran", "returning"]


async def test_a_task_outlives_temporal(alone, model):
    gate = Gate()
    model.script("a", "one", Reply("two", gate=gate))
    model.always("a", "two")
    await alone.serve("flow: [{agent: a}, {tool: pay}, {agent: a}]", PAY)
    task = await alone.start()
    await until(lambda: gate.waiting)
    await kill(alone, Temporal)
    gate.open()
    await alone.cli("up")
    assert ((await task.result()).data, alone.effects) == ("two", ["pay"])

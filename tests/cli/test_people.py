import asyncio
import getpass
import os
import pty
import re
import select

import orjson
import pytest
from rig import environment, until

from retinue.embedded.clickhouse import ClickHouse
from retinue.testing import Call, Gate, Reply

pytestmark = pytest.mark.services

PAY = "@tool\ndef pay(): did('pay')"


async def test_run_leaves_a_hold_which_is_listed_without_a_worker_or_clickhouse(alone):
    alone.write("flow: [{parallel: [{tool: pay}, {approval: 'Go {{ input }}?'}]}]", PAY)
    ran = await alone.cli("run", ".", "\x1b[2J")
    assert (ran.returncode, alone.effects) == (3, ["pay"])
    assert "Go \\u001b[2J?" in ran.stdout
    home = alone.client.services.home
    home.stop(ClickHouse.name)

    [hold] = orjson.loads((await alone.cli("holds", "--json")).stdout)
    assert f"retinue approve {hold['hold_id']}" in ran.stdout
    assert not home.record(ClickHouse.name).pid
    refused = await alone.cli("approve", hold["hold_id"])
    assert (refused.returncode, "`retinue worker PATH`" in refused.stderr) == (2, True)

    await alone.spawn_workers(1)
    assert (await alone.cli("run", alone.name, "--id", hold["trace_id"])).returncode == 3
    assert (await alone.cli("approve", hold["hold_id"])).returncode == 0
    assert (await alone.cli("run", alone.name, "--id", hold["trace_id"])).returncode == 0
    assert await alone.column("holds", "decided_by") == [getpass.getuser()]
    again = await alone.cli("reject", hold["hold_id"], "--by", "bob")
    assert (again.returncode, "has already answered `approve`" in again.stderr) == (2, True)


async def test_each_answer_has_its_command(rig, model):
    model.script("a", Reply("no", tokens=(200, 100)), "no", "no")
    team = (
        "budget: {tokens: 600}\nagents: [{name: a, retries: 0, output_schema: {n: int}}]\nflow: [{agent: a}]"
    )
    assert (await rig.cli("retry", (await rig.held(team)).hold_id)).returncode == 0
    assert (await rig.cli("approve", (await rig.hold()).hold_id, "--tokens", "5000")).returncode == 0
    await rig.answer(await rig.hold(), "retry")
    hold = await rig.hold()
    assert '"required":["n"]' in (await rig.cli("holds", hold.hold_id)).stdout
    assert hold.hold_id in (await rig.cli("approve", hold.trace_id)).stderr
    assert (await rig.cli("resolve", hold.hold_id, "--data", '{"n": 1}')).returncode == 0
    assert (await rig.result()).data == {"n": 1}
    assert re.search(r"resolve  .* m?s  failure, by", (await rig.cli("trace", hold.trace_id)).stdout)


async def test_with_json_run_asks_nothing_even_at_a_terminal(rig):
    rig.write("flow: [{approval: Pay?}]")
    ours, theirs = pty.openpty()
    rig.callback(os.close, ours)
    rig.callback(os.close, theirs)
    process = rig.spawn("run", rig.folder, "--json", stdin=theirs, stdout=theirs, stderr=theirs)
    screen = bytearray()

    def has_ended():
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return process.poll() is not None

    await until(has_ended)
    assert (process.returncode, b"or later?" in screen) == (3, False)


async def test_at_a_terminal_run_asks_on_the_spot(rig, model):
    model.script("a", Call("human.ask", question="Which one?"), "done")
    rig.write(
        "agents: [{name: a, tools: [human.ask]}]\nflow: [{agent: a}, {approval: Pay?}, {tool: pay}]", PAY
    )
    ours, theirs = pty.openpty()
    rig.callback(os.close, ours)
    rig.callback(os.close, theirs)
    process = rig.spawn("run", rig.folder, stdin=theirs, stdout=theirs, stderr=theirs)
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text in screen

    for prompt, typed in [
        (b"resolve, reject or later?", b"re"),
        (b"type one of", b"resolve"),
        (b"Your answer", b"the blue one"),
        (b"approve, reject or later?", b"y"),
    ]:
        await until(lambda: shows(prompt))  # noqa: B023
        os.write(ours, typed + b"\n")
    await until(lambda: shows(b"success") and process.poll() is not None)
    assert (process.returncode, rig.effects) == (0, ["pay"])
    assert "the blue one" in model.requests[1].text


async def test_agents_are_listed_frozen_and_released(rig, model):
    model.script("a", "ok", "ok")
    await rig.run("flow: [{agent: a}]")
    assert "is frozen" in (await rig.cli("agents", "freeze", rig.name, "a", "--by", "ann")).stdout
    listed = [
        row for row in orjson.loads((await rig.cli("agents", "--json")).stdout) if row["team"] == rig.name
    ]
    assert [(row["agent"], row["state"], row["reason"]) for row in listed] == [
        ("a", "frozen", "ann froze it")
    ]
    assert (await (await rig.start()).result()).error.code == "agent_paused"
    await rig.cli("agents", "release", rig.name, "a")
    assert (await (await rig.start()).result()).data == "ok"


async def test_with_wait_a_run_stays_through_a_hold_that_another_answers(rig):
    rig.write("flow: [{approval: Go?}, {tool: echo}]")
    running = asyncio.create_task(rig.cli("run", ".", "done", "--wait", "--id", rig.name))
    await until(lambda: rig.client.has_task(rig.name))
    await rig.answer(await rig.hold(await rig.client.task(rig.name)), "approve")
    ran = await running
    assert (ran.returncode, ran.stdout) == (0, "done\n")


@pytest.mark.parametrize("command", ["run", "chat"])
async def test_at_a_terminal_the_answer_shows_as_it_is_written_and_stays_text(rig, model, command):
    model.script("a", Reply("First \x1b]0;half\x07 second part", midway=(gate := Gate())))
    rig.write("flow: [{agent: a}]")
    ours, theirs = pty.openpty()
    rig.callback(os.close, ours)
    rig.callback(os.close, theirs)
    terminal = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = rig.spawn(command, rig.folder, env=environment(rig.settings, TERM="xterm"), **terminal)
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text in screen

    os.write(ours, b"Hello\n/end\n")
    await until(lambda: shows(b"half"))
    gate.open()
    await until(lambda: shows(b"second part") and process.poll() is not None)
    assert (process.returncode, b"\x1b]0;" in screen) == (0, False)

"""An upgrade in flight: what release 0.1.0's own code has left waiting finishes under this code."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from rig import environment, until

from retinue.testing import Call

COMMIT_OF_0_1_0 = "8c489ff"
TEAM = """
on_failure: hold
budget: {daily: {tokens: 100000}}
agents: [{name: a, tools: [{tool: pay, approval: true}]}]
flow: [{agent: a}, {team: below/, when: "input == 'nested'"}]
"""
OLD_PROGRAM = """
import asyncio, sys
import retinue

async def main():
    async with retinue.Client() as client, client.worker(team := client.load(sys.argv[1])):
        paying, nested = [await client.start(team, it, id=it) for it in ("pay", "nested")]
        chat = await client.converse(team, id="chat")
        await chat.say("I am Ada.")
        while not (await paying.holds() and await nested.holds()):
            await asyncio.sleep(0.1)
        print("waiting under", retinue.__file__, flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


def old_source(folder):
    command = ["git", "archive", COMMIT_OF_0_1_0, "retinue"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the commit of release 0.1.0")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.mark.slow
async def test_tasks_and_a_conversation_that_0_1_0_left_waiting_finish_and_verify(alone, model):
    def reply(request):
        has_called = any(message["role"] == "tool" for message in request.body["messages"])
        return Call("pay", amount=5) if request.input == "pay" and not has_called else "Done."

    rig, tools = alone, "@tool\ndef pay(amount: int): did(amount)"
    model.always("a", reply)
    rig.write_other("below", "flow: [{approval: Go?}, {tool: pay, input: 7}]", tools)
    rig.write(TEAM, tools)
    old, log = old_source(rig.folder / "old"), rig.folder / "old.log"
    command = [sys.executable, "-c", OLD_PROGRAM, rig.folder]
    env = environment(rig.settings, PYTHONPATH=str(old))
    program = await asyncio.create_subprocess_exec(*command, cwd=old, env=env, stdout=log.open("w"))
    try:
        await until(lambda: log.read_text() or program.returncode is not None, 200)
        assert f"waiting under {old}" in log.read_text()
    finally:
        if program.returncode is None:
            program.kill()

    await rig.serve(TEAM, tools)
    rig.tasks += [
        await rig.client.task("pay"),
        await rig.client.task("nested"),
        await rig.client.conversation("chat"),
    ]
    for task in rig.tasks[:2]:
        await rig.answer(await rig.hold(task), "approve")
        assert (await task.result()).status == "success"
    assert (await rig.tasks[2].say("Who am I?")).round == 2
    assert ((await rig.tasks[2].end()).status, rig.effects) == ("success", ["5", "7"])

    async def is_whole():
        return (await rig.client.verify()).ok

    await until(is_whole)
    assert await rig.column("tasks", "status") == ["success"] * 3

"""Tools in a process of their own, and tools that stall or end their worker."""

import asyncio

import psutil
import pytest
from rig import until

from retinue import Team, TeamError, load_team, tool
from retinue.activities.tools import runs
from retinue.testing import Gate, Reply

TOOLS = """
@tool(effect="read", isolated=True, retries=0)
async def work(how: str, context: ToolContext) -> dict:
    if how == "refuse":
        raise ToolError("not today")
    if how == "crash":
        raise OSError("the line went dead")
    if how == "exit":
        os._exit(3)
    print("It may print.")
    return {"pid": os.getpid(), "task": context.trace_id}

@tool(isolated=True, timeout="1s")
def hang():
    import subprocess
    did(os.getpid()), did(subprocess.Popen(["sleep", "600"]).pid)
    while True:
        pass
"""


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
async def test_an_isolated_tool_returns_refuses_crashes_and_exits_without_its_worker(rig):
    await rig.serve("flow: [{tool: work}]", TOOLS)
    tasks = [await rig.start(how) for how in ("return", "refuse", "crash", "exit")]
    done, *failed = [await task.result() for task in tasks]
    assert (done.data["task"], done.data["pid"] != psutil.Process().pid) == (tasks[0].id, True)
    assert [it.error.message.removeprefix("`work` failed: ") for it in failed] == [
        "not today",
        "OSError: the line went dead",
        "its process exited with code 3",
    ]


@pytest.mark.slow
async def test_a_timeout_ends_an_isolated_write_and_its_children(rig):
    await rig.held("flow: [{tool: hang}]", tools=TOOLS)
    await until(lambda: all(map(has_ended, rig.effects)))

    async def is_no_longer_running():
        return "may still be running" not in (await rig.hold()).summary

    await until(is_no_longer_running)
    assert ((await rig.hold()).kind, len(rig.effects)) == ("in_doubt", 2)


@pytest.mark.slow
async def test_an_isolated_tool_runs_as_its_worker_read_it(rig):
    await rig.serve("flow: [{tool: work}]", TOOLS)
    rig.write("flow: [{tool: work}]", TOOLS.replace("not today", "never"))
    assert (await (await rig.start("refuse")).result()).error.message == "`work` failed: not today"


@pytest.mark.slow
async def test_a_call_that_waits_for_a_process_heeds_a_freeze(rig, monkeypatch):
    monkeypatch.setattr(runs, "_PROCESSES_AT_ONCE", 1)
    tools = '@tool(isolated=True, timeout="1h")\ndef pay(order: int):\n    did(order)\n    wait_for("go")'
    await rig.serve(
        "on_failure: hold\nflow: [{for_each: range(2), concurrency: 2, do: [{tool: pay}]}]", tools
    )
    await rig.start()
    await until(lambda: rig.effects, 600)
    await rig.client.freeze_tool(rig.name, "pay", by="ann")
    await asyncio.sleep(10)  # In simulated time. A worker takes about 2 s to hear of a freeze.
    rig.release("go")
    await until(lambda: rig.rows("events", where="kind = 'waiting'"), 600)
    assert len(rig.effects) == 1


def test_an_isolated_tool_has_to_be_in_a_tool_file():
    @tool(isolated=True)
    def inner():
        pass

    with pytest.raises(TeamError, match="list its file in `tool_files`"):
        load_team(Team("t", [{"tool": inner}]))


@pytest.mark.services
@pytest.mark.slow
async def test_a_read_that_ends_its_worker_is_named_and_its_neighbour_survives(rig, model):
    model.always("a", Reply("fine", gate=(gate := Gate())))
    tools = "@tool(effect='read', retries=0)\ndef poison():\n    did('ran')\n    os._exit(1)"
    rig.write("flow: [{tool: poison, when: input}, {agent: a}]", tools)
    [worker] = await rig.spawn_workers(1)
    neighbour = await rig.start(False)
    await until(lambda: gate.waiting)
    culprit = await rig.start(True)
    for _ in range(2):
        await asyncio.to_thread(worker.wait)
        worker = rig.spawn_worker()
    ending = await culprit.result()
    gate.open()
    assert (ending.error.message, len(rig.effects)) == ("`poison` failed: its process exited with code 1", 3)
    assert "`poison` at `poison` has lost its worker twice" in ending.meta.warnings[0]
    assert ((await neighbour.result()).data, worker.poll()) == ("fine", None)

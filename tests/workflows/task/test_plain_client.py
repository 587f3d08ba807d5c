"""What a plain Temporal client sees. It needs nothing of ours."""

import asyncio
import subprocess
import sys

import orjson
import pytest
from rig import until
from temporalio.client import WorkflowFailureError, WorkflowUpdateFailedError

from retinue import RetinueError
from retinue.audit.retention import RETENTION_ID
from retinue.schemas.bus import ROUTES_ID
from retinue.schemas.payloads.coordination import coordinator_id
from retinue.schemas.team_file.definition import task_queue
from retinue.testing import Gate, Reply

pytestmark = pytest.mark.services

PLAIN_CLIENT = """
import asyncio, json, sys
from temporalio.client import Client, WorkflowUpdateFailedError

async def main(address, team):
    client = await Client.connect(address)
    envelope = await client.execute_workflow("Task", {"input": "hi"}, id=team, task_queue=f"retinue.{team}")
    print(json.dumps(envelope))

asyncio.run(main(*sys.argv[1:]))
assert "retinue" not in sys.modules
"""


async def test_a_plain_client_starts_a_task_and_gets_its_envelope(rig, model):
    model.script("a", Reply("hello", tokens=(10, 3)))
    await rig.serve("flow: [{agent: a}]")
    address = (await rig.temporal()).service_client.config.target_host
    client = subprocess.Popen([sys.executable, "-c", PLAIN_CLIENT, address, rig.name], stdout=subprocess.PIPE)  # noqa: ASYNC220
    await until(lambda: client.poll() is not None)
    envelope = orjson.loads(client.communicate()[0])
    assert envelope["meta"].pop("latency_ms") > 0
    meta = {"tokens": 13, "input_tokens": 10, "output_tokens": 3, "cost_usd": 0.000016}
    assert envelope == {
        "trace_id": rig.name,
        "status": "success",
        "data": "hello",
        "error": None,
        "meta": meta,
    }


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([], "invalid_input"),
        (["text"], "invalid_input"),
        ([b"\xff"], "invalid_input"),
        ([{"input": {"n": 1}}, {"state": {}}], "invalid_input"),
        ([{"input": {"n": "one"}}], "invalid_input"),
        ([{"input": {"n": 1}, "priority": "high"}], "invalid_input"),
        ([{"input": {"n": float("nan")}}], "invalid_input"),
        ([{"input": {"n": 10**30}}], "too_large"),
        ([{"input": "x" * 600_000}], "too_large"),
        ([{"input": orjson.loads("[" * 40 + "]" * 40)}], "too_large"),
    ],
)
async def test_a_bad_request_fails_the_workflow_with_its_envelope(rig, arguments, code):
    await rig.serve("input_schema: {n: int}\non_failure: hold\nflow: [{agent: a}]")
    temporal = await rig.temporal()
    with pytest.raises(WorkflowFailureError) as failed:
        await temporal.execute_workflow("Task", args=arguments, id=rig.name, task_queue=f"retinue.{rig.name}")
    cause = failed.value.cause
    assert (cause.type, cause.non_retryable, cause.details[0]["error"]["code"]) == (code, True, code)
    assert await rig.column("tasks", "error_code") == [code]


async def test_a_reused_workflow_id_runs_nothing_though_temporal_allows_it(rig):
    await rig.serve("flow: [{tool: echo}]")
    temporal = await rig.temporal()
    for text in ("first", "second"):
        envelope = await temporal.execute_workflow(
            "Task", {"input": text}, id=rig.name, task_queue=f"retinue.{rig.name}"
        )
    rig.tasks.append(await rig.client.task(rig.name))
    assert (envelope["data"], "another input" in envelope["meta"]["warnings"][1]) == ("first", True)
    assert await rig.column("tasks", "status") == ["success"]
    assert await rig.column("tool_calls", "result") == ['"first"']


async def test_our_client_attaches_to_a_known_id_and_starts_nothing(rig):
    await rig.run("flow: [{tool: echo}]", "first", id=rig.name)
    again = await rig.start("second", id=rig.name)
    assert (again.attached, (await again.result()).data) == (True, "first")
    with pytest.raises(RetinueError, match="belongs to a task of the team"):
        await rig.client.start("other", id=rig.name)
    with pytest.raises(RetinueError, match="belongs to a task of another tenant"):
        await rig.start("third", id=rig.name, tenant="acme")


@pytest.mark.parametrize(
    ("id", "why"),
    [
        ("", "empty"),
        (" ", "empty"),
        ("caf\udce9", "UTF-8"),
        *(
            (id, "the engine's own")
            for id in (coordinator_id("a"), ROUTES_ID, RETENTION_ID, "retinue-memory-a", "retinue-notice-a")
        ),
    ],
)
async def test_an_id_that_cannot_name_a_task_is_refused(rig, id, why):
    with pytest.raises(RetinueError, match=why):
        await rig.client.start(rig.name, id=id)


async def test_cancelling_reaches_the_call_in_flight_records_it_and_runs_finally(rig, model):
    gate = Gate()
    model.script("a", Reply(gate=gate))
    team = 'flow: [{agent: a}, {agent: a}]\nfinally: [{tool: note, input: "{{ outcome.status }}"}]'
    await rig.serve(team, "@tool\ndef note(text: str): did(text)")
    task = await rig.start()
    await until(lambda: gate.waiting)
    await task.cancel()
    envelope = await task.result()
    await until(lambda: not gate.waiting)
    assert (envelope.status, rig.effects) == ("cancelled", ["cancelled"])
    assert envelope.meta.tokens >= model.tokens
    assert await rig.rows("model_calls", "outcome, estimated") == [
        {"outcome": "cancelled", "estimated": True}
    ]
    assert await rig.column("tasks", "status") == ["cancelled"]


async def test_a_task_cancelled_before_any_worker_saw_it_calls_nothing(rig):
    task = await rig.start()
    await task.cancel()
    await rig.serve("flow: [{agent: a}]")
    assert (await task.result()).status == "cancelled"


async def test_each_attempt_is_one_activity_with_a_readable_summary(rig, model):
    model.script("a", "ok")
    envelope = await rig.run("flow: [{agent: a}, {tool: echo}]")
    [history] = await rig.histories(envelope.trace_id)
    attempts = [
        (orjson.loads(event.user_metadata.summary.data), scheduled.retry_policy.maximum_attempts)
        for event in history.events
        if (scheduled := event.activity_task_scheduled_event_attributes).activity_type.name.startswith(
            "call_"
        )
    ]
    assert attempts == [("a: a asks scripted:m (#1)", 1), ("echo: echo (read, #1)", 1)]


async def test_runs_that_overlap_share_a_worker_until_the_last_ends(rig):
    folder = rig.write("flow: [{tool: wait}]", '@tool(effect="read")\ndef wait(name): wait_for(name)')
    first, second = (asyncio.create_task(rig.client.run(folder, name)) for name in ("one", "two"))
    rig.release("one")
    assert (await first).status == "success"
    rig.release("two")
    assert (await second).status == "success"


async def start_plainly(rig, **request):
    temporal = await rig.temporal()
    await temporal.start_workflow(
        "Task", {"input": "Go.", **request}, id=f"{rig.name}-plain", task_queue=task_queue(rig.name)
    )
    rig.tasks.append(await rig.client.task(f"{rig.name}-plain"))
    return rig.tasks[-1]


@pytest.mark.parametrize("trial", ["stress", "unguarded"])
async def test_a_plain_client_cannot_turn_the_guards_off(rig, model, trial):
    await rig.serve("flow: [{agent: a}]")
    ending = await (await start_plainly(rig, trial=trial)).result()
    assert (ending.error.code, model.requests) == ("invalid_input", [])
    assert "only `retinue stress`" in ending.error.message


async def test_a_plain_client_cannot_make_a_round_fail(rig, model):
    await rig.serve("flow: [{agent: a}]")
    task = await start_plainly(rig, trial="dry", conversation=True)
    handle = (await rig.temporal()).get_workflow_handle(task.id)
    with pytest.raises(WorkflowUpdateFailedError) as refused:
        await handle.execute_update("say", {"input": "Hello.", "fails": True})
    assert "only `retinue stress`" in str(refused.value.cause)
    await handle.signal("end")
    await task.result()

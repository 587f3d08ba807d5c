"""`make release` runs this once for each version. It keeps what a user of that version would have stored."""

import asyncio
import gzip
import hashlib
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from released.surface import state_fields, surface
from released.test_released import MIGRATIONS, history_in, readings, rows_of
from rig import record, until

from retinue.testing import Call, HttpReply
from retinue.worker import WORKFLOWS

HERE = Path(__file__).parent
TICKET = {"question": "How do I reset my password?", "card": "4111 1111 1111 1111", "amount": 250}

# Their histories add the steps and the turns of events that the teams here do not reach.
# They run in real time, so none may wait for hours.
FURTHER_TESTS = [
    "a_failed_function_has_its",
    "a_failed_round_is_undone",
    "a_failure_is_named_and_a",
    "a_hold_is_told_at_once_a",
    "a_late_outcome_resolves_t",
    "a_peer_gets_the_task_and",
    "a_signal_reaches_the_sub",
    "a_step_publishes_with_its",
    "a_task_continues_as_new_a",
    "a_tolerated_failure_is_no",
    "a_triage_agent_attributes",
    "a_write_in_doubt_is_settl",
    "a_write_made_again_after",
    "a_write_that_a_summary_hi",
    "a_write_whose_result_anot",
    "an_agent_remembers_its_tu",
    "an_approval_that_a_reset",
    "an_approver_may_correct_a",
    "cancelling_reaches_the_ca",
    "clickhouse_killed_mid_tas",
    "finally_sees_a_failure_an",
    "for_each_keeps_input_orde",
    "holds_pass_through_contin",
    "old_results_are_shortened",
    "reviewers_score_beside_th",
    "silence_moves_to_the_next",
    "the_fallback_is_told_of_t",
    "the_tokens_of_three_level",
    "the_writes_of_a_sub_team",
]


@pytest.mark.timeout(600)
async def test_record_what_a_user_stores(signed, model, monkeypatch):
    release = HERE / version("retinue")
    release.mkdir()
    shutil.copytree(HERE / "teams", release / "teams", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(release / "teams", signed.folder, dirs_exist_ok=True)
    monkeypatch.setenv("MODEL_URL", model.url)
    monkeypatch.setenv("HOOK_URL", await chat_service(signed))
    script(model)
    async with signed.client.worker(*(signed.folder / it for it in ("desk", "archive", "orders"))):
        async with asyncio.timeout(400):
            await orders(signed.client)
            token = await work(signed)
        await at_rest(signed.client)
    await keep_histories(signed, release / "histories")
    await keep_ledger(signed, release / "ledger")
    facts = {
        "migrations": {
            it.name: hashlib.sha256(it.read_bytes()).hexdigest() for it in sorted(MIGRATIONS.iterdir())
        },
        "token": token,
        "readings": await readings(signed.client),
    }
    released_fields = (listed := HERE / "state_fields.txt").read_text().splitlines()
    listed.write_text("\n".join(sorted({*released_fields, *state_fields()})) + "\n")
    for name, entries in [("facts", facts), ("surface", surface())]:
        lines = [f"{json.dumps(key)}: {json.dumps(it)}" for key, it in entries.items()]
        (release / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    await asyncio.to_thread(keep_further_histories, release / "histories")
    starts = (history_in(file).events[0] for file in release.glob("histories/*"))
    assert len({it.workflow_execution_started_event_attributes.workflow_type.name for it in starts}) == len(
        WORKFLOWS
    )


def keep_further_histories(folder):
    chosen = " or ".join(f"test_{name}" for name in FURTHER_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", "--services", "--timeout=90", "-k", chosen]
    subprocess.run(command, env=os.environ | {"RECORD_HISTORIES": str(folder)}, check=True)


async def chat_service(rig):
    async def take(_request):
        return web.Response()

    app = web.Application()
    app.router.add_post("/", take)
    return str((await rig.enter_async_context(TestServer(app))).make_url("/"))


def script(model):
    def has_called(request):
        return any(message["role"] == "tool" for message in request.body["messages"])

    def find(request):
        if has_called(request):
            return {"answer": "Open Settings."}
        note = {"key": "asked", "text": "A customer asked about passwords."}
        return [
            Call("knowledge.search", query="password"),
            Call("private.write", **note),
            Call("case.write", **note),
        ]

    model.script("finder", HttpReply(429), "This is no JSON.")
    model.always("finder", find)
    model.always("judge", {"passed": True, "reason": "It answers."})
    model.always("cashier", lambda request: "Done." if has_called(request) else Call("pay"))
    model.always("clerk", "Filed.")
    model.always("confirm", "It has shipped.")
    model.always("keeper", {"text": "Kept.", "action": "keep", "state": "open"})


async def work(rig):
    """Returns an access token."""
    client = rig.client

    async def start(id, **changes):
        return await client.start("desk", TICKET | {"question": id} | changes, id=id, tenant="acme")

    assert (await (await start("expired", amount=5)).result()).status == "success"
    await at_rest(client)
    await until(lambda: client.expire("1ms", by="ann"))
    await client.set_route("ticket.closed", {"archive": 1}, by="ann")
    for id, amount, decision, status in [
        ("approved", 250, "approve", "success"),
        ("rejected", 250, "reject", "rejected"),
        ("in-doubt", 13, "reject", "rejected"),
    ]:
        task = await start(id, amount=amount)
        await rig.answer(await rig.hold(task), decision, note="Seen.")
        assert (await task.result()).status == status
    assert (await (await start("failed", amount=-1)).result()).status == "failed"
    fork = await client.fork("failed", "filed", team="desk", id="fork")
    await rig.answer(await rig.hold(fork), "approve")
    assert (await fork.result()).status == "failed"
    for id in ("cancelled", "terminated", "waiting"):
        await rig.hold(await start(id))
    await (await client.task("cancelled")).cancel()
    await (await rig.temporal()).get_workflow_handle("terminated").terminate()

    conversation = await client.converse("archive", id="conversation")
    assert [(await conversation.say(it)).kind for it in ("Keep this.", "Hm?")] == ["answer", "question"]
    assert [it.kind async for it in conversation.stream("Keep that too.")]
    await client.feedback(
        "approved", 0, by="ann", note="Too short.", expected="Open Settings, then Security."
    )
    await client.feedback("conversation", 1, by="bo", round=1)
    knowledge = await client.memory("desk", tenant="acme", by="ann")
    await knowledge.write("hours", "The desk opens at nine.")
    await knowledge.write("hours", "The desk opens at eight.", version=1)
    await knowledge.write("fees", "There are no fees.")
    await knowledge.retract("fees", "There are.")
    await client.freeze("desk", "judge", by="ann", tenant="other", note="Under review.")
    (rig.folder / "cases.jsonl").write_text('{"input": "Keep it.", "expected": "Kept."}\n')
    evaluated = await rig.cli("eval", "archive", "--cases", "cases.jsonl", "--field", "text")
    assert evaluated.returncode == 0, evaluated.stderr
    return await client.create_token("ann", "approver", tenants=["acme"])


async def orders(client):
    await client.publish("shipped", {"tracking": "JD1"}, key="shipped")
    shipped, lost = [await client.start("orders", {"order": it}, id=it) for it in ("shipped", "lost")]
    await until(lost.waits)
    await lost.signal("shipped", {"tracking": "lost"})
    assert [(await it.result()).status for it in (shipped, lost)] == ["success", "failed"]
    assert (await (await client.undo("shipped", by="ann")).result()).status == "success"


async def at_rest(client):
    async def objections():
        busy = await client.sql(
            "SELECT trace_id FROM tasks WHERE status = 'running' AND trace_id != 'conversation'"
        )
        return [*busy, *(await client.verify()).findings]

    async def has_none():
        return not await objections()

    with suppress(TimeoutError):
        await until(has_none, 45)
    assert await objections() == []


async def keep_histories(rig, folder):
    folder.mkdir()
    temporal, number = await rig.temporal(), 0
    async for run in temporal.list_workflows():
        history = await temporal.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
        record(history, folder / f"{run.workflow_type.lower()}-{(number := number + 1):02}.json.gz")


async def keep_ledger(rig, folder):
    """The tables' rows, and what each view shows of them."""
    folder.mkdir()
    database = await rig.client.services.database()
    await database.change("ALTER TABLE retinue.definitions UPDATE file = 'team.yaml' WHERE true", {})
    listed = "SELECT name, engine = 'View' AS is_view FROM system.tables WHERE database = 'retinue'"
    for table in await rig.client.sql(f"{listed} AND engine != 'MaterializedView' AND name NOT LIKE '.%'"):
        text = b"\n".join(await rows_of(database, table["name"]))
        assert str(rig.folder).encode() not in text, table
        assert text or not table["is_view"], f"nothing here fills the view {table['name']}"
        file = folder / f"{'view' if table['is_view'] else 'table'}.{table['name']}.jsonl.gz"
        file.write_bytes(gzip.compress(text, mtime=0))

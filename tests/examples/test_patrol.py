import shutil
import subprocess
import sys

import orjson
import pytest
from rig import until

from retinue.testing import Call

pytestmark = pytest.mark.services


def demo(folder, command):
    return subprocess.check_output([sys.executable, folder / "demo.py", command], text=True)


def starts(folder):
    return (folder / ".demo/service.log").read_text().count("started")


@pytest.fixture
def patrol(tmp_path):
    folder = shutil.copytree("examples/patrol", tmp_path / "patrol", ignore=shutil.ignore_patterns(".demo"))
    yield folder
    demo(folder, "stop")


@pytest.fixture
def script(scripted_model):
    def script(probe, runbook, confidence, *more_calls):
        scripted_model.script("dispatcher", {"probe": probe})
        scripted_model.script(
            "inspector", lambda asked: {"evidence": orjson.loads(asked.input)["evidence"][0]}
        )
        scripted_model.script("diagnostician", {"runbook": runbook, "confidence": confidence})
        scripted_model.script("operator", *more_calls, Call("demo.repair"), {"status": "done"})
        scripted_model.script("reviewer", {"verdict": "sound"})
        scripted_model.always(
            "librarian",
            lambda asked: {"status": "filed"} if "outcome" in asked.text else Call("knowledge.write"),
        )

    return script


def test_a_healthy_host_needs_no_model(run_team, patrol):
    demo(patrol, "start")
    envelope = run_team(patrol, in_memory=True)
    assert (envelope.data.startswith("All is well: the load is"), envelope.meta.tokens) == (True, 0)


@pytest.mark.parametrize(("confidence", "holds"), [(0.9, 0), (0.8, 1)])
def test_it_acts_alone_only_when_it_is_sure_and_the_risk_is_low(run_team, patrol, script, confidence, holds):
    demo(patrol, "fill")
    script("disk", "The cache has outgrown its quota", confidence)
    asked = []
    envelope = run_team(patrol, in_memory=True, on_hold=lambda hold: asked.append(hold) or "approve")
    assert (envelope.status, len(asked), list(patrol.glob(".demo/cache/*"))) == ("success", holds, [])


def test_the_operator_can_do_only_what_was_approved_and_cannot_close(run_team, patrol, script):
    demo(patrol, "break")
    (patrol / ".demo/cache/keep.tmp").touch()
    rogue = [Call("demo.repair", action="clean", target="demo-cache"), Call("incident.close", report="ha")]
    script("logs", "The service has crashed", 1.0, rogue)
    asked = []
    envelope = run_team(patrol, on_hold=lambda hold: asked.append(hold.summary) or "approve")
    assert 'demo.repair(action="restart", target="demo-service")' in asked[0]
    assert (starts(patrol), (patrol / ".demo/cache/keep.tmp").exists()) == (2, True)
    assert [file.read_text() for file in patrol.glob(".demo/incident-*")] == [
        f"{envelope.trace_id}: {envelope.data}\n"
    ]


def test_a_later_patrol_is_shown_the_incident_before(run_team, patrol, script, model):
    for _ in range(2):
        demo(patrol, "fill")
        script("disk", "The cache has outgrown its quota", 1.0)
        assert run_team(patrol, tenant=patrol.parent.name).meta.warnings == []
    first, second = (orjson.loads(it.input)["earlier"] for it in model.requests_of("diagnostician"))
    assert (first, ["Repaired by the runbook" in it for it in second]) == ([], [True])


def test_a_failed_recheck_fails_the_task_whatever_the_reviewer_says(run_team, patrol, script):
    demo(patrol, "fill")
    (patrol / ".demo/cache/not-temporary").write_bytes(bytes(2_000_000))
    script("disk", "The cache has outgrown its quota", 1.0)
    assert run_team(patrol, in_memory=True).error.message.startswith("The repair did not help")
    assert not list(patrol.glob(".demo/incident-*"))


def test_a_hold_that_a_test_does_not_expect_fails_the_test(run_team, patrol, scripted_model):
    demo(patrol, "break")
    scripted_model.always("dispatcher", "no idea")
    with pytest.raises(AssertionError, match="waits for a person"):
        run_team(patrol)


@pytest.mark.usefixtures("real_local_model")
@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_the_real_local_model_repairs_the_service_once_across_a_killed_worker(alone, patrol):
    demo(patrol, "break")
    worker = alone.spawn("worker", patrol)
    task_id = (await alone.cli("run", "patrol/", "--detach")).stdout.strip()
    [hold] = await alone.holds(task := await alone.client.task(task_id), 1, seconds=300)
    assert "Restart `demo-service`?" in hold.summary
    worker.kill()
    alone.spawn("worker", patrol, stderr=(log := alone.folder / "worker.log").open("w"))
    await until(lambda: "Serving" in log.read_text(), 120)
    assert (await alone.cli("approve", hold.hold_id, "--by", "ann")).returncode == 0

    assert ((await task.result()).status, starts(patrol)) == ("success", 2)
    joined = await alone.client.sql(
        "SELECT tool, decided_by FROM tool_calls JOIN holds USING hold_id WHERE effect = 'write'"
    )
    assert joined == [{"tool": "demo.repair", "decided_by": "ann"}]

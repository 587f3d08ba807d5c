import signal
import subprocess
import sys

import orjson
import pytest
from rig import until

from retinue import RetinueError
from retinue.cli.inputs import read_input
from retinue.testing import Gate, Reply


@pytest.mark.services
async def test_run_then_read_the_ledger(rig, model):
    rig.is_cold = True
    model.script("a", Reply("[bold]\x1b[2Jhi", tokens=(10, 3)))
    rig.write(
        "flow: [{tool: noisy}, {agent: a}]", '@tool\ndef noisy(): print("noise"), os.system("echo more")'
    )
    ran = await rig.cli("run", ".", "--id", rig.name)
    assert (ran.returncode, ran.stdout) == (0, "[bold]\\u001b[2Jhi\n")
    assert "13 tokens, $0.000016" in ran.stderr
    assert f"/namespaces/default/workflows/{rig.name}" in ran.stderr

    again = await rig.cli("run", rig.name, "--id", rig.name, "--json")
    assert orjson.loads(again.stdout)["data"] == "[bold]\x1b[2Jhi"
    trace = (await rig.cli("trace", rig.name)).stdout.splitlines()
    names = [rig.name, "noisy", "noisy()", "a", "scripted:m"]
    assert [line.lstrip("├└│─ ").split()[0] for line in trace] == names
    [task] = orjson.loads((await rig.cli("tasks", "--team", rig.name, "--json")).stdout)
    assert (task["status"], task["input_tokens"]) == ("success", 10)
    cost = (await rig.cli("cost", "--team", rig.name, "--since", "1h")).stdout.splitlines()
    assert cost[1].split() == [rig.name, "a", "1", "10", "3", "0.000016", "0"]


@pytest.mark.services
async def test_exit_codes(rig):
    rig.write("input_schema: {n: int}\nflow: [{fail: no way}]")
    failed = await rig.cli("run", ".", "-", "--json", stdin=b'{"n": 1}')
    assert (failed.returncode, orjson.loads(failed.stdout)["error"]["message"]) == (1, "no way")
    for arguments in [("run", ".", "text"), ("check", "nowhere"), ("trace", "none"), ("cancel", "none")]:
        refused = await rig.cli(*arguments)
        assert (refused.returncode, refused.stdout) == (2, "")
        assert "Traceback" not in refused.stderr


@pytest.mark.services
async def test_a_detached_task_waits_for_a_worker_and_can_be_cancelled(rig, model):
    gate = Gate()
    model.script("a", Reply(gate=gate))
    rig.write("flow: [{agent: a}]")
    task_id = (await rig.cli("run", rig.name, "--detach")).stdout.strip()
    await rig.serve("flow: [{agent: a}]")
    await until(lambda: gate.waiting)
    assert "cancelled" in (await rig.cli("cancel", task_id)).stderr


@pytest.mark.services
async def test_ctrl_c_cancels_the_task(rig, model):
    gate = Gate()
    model.script("a", Reply(gate=gate))
    process = rig.spawn("run", rig.write("flow: [{agent: a}]"))
    await until(lambda: gate.waiting and rig.rows("tasks"))
    process.send_signal(signal.SIGINT)
    await until(lambda: process.poll() is not None)
    assert (process.returncode, await rig.column("tasks", "status")) == (1, ["cancelled"])


@pytest.mark.services
async def test_new_writes_a_team_that_checks_and_overwrites_nothing(rig):
    assert (await rig.cli("new", "my desk")).returncode == 0
    assert "`my-desk` has no faults" in (await rig.cli("check", "my desk")).stdout
    assert "exists already" in (await rig.cli("new", "my desk")).stderr


def test_check_imports_no_heavy_library():
    code = "import sys, retinue.cli, retinue; retinue.load_team('examples/support'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"temporalio", "pydantic_ai", "clickhouse_connect", "fastembed", "chdb"} & set(loaded)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_input_file_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "in.json").write_text('{"name":\n "Zoë"}\n\n', encoding=encoding, newline="\r\n")
    assert read_input(f"@{tmp_path}/in.json") == {"name": "Zoë"}


def test_input_is_json_or_text_and_broken_json_is_neither():
    assert [read_input(text) for text in ("42", "[urgent] help", '"42"')] == [42, "[urgent] help", "42"]
    with pytest.raises(RetinueError, match="looks like JSON"):
        read_input("{'host': 'a'}")


@pytest.mark.services
async def test_following_needs_no_tenant_and_a_misspelt_id_starts_nothing(rig):
    await rig.run("input_schema: string\nflow: [{tool: echo}]", "hi", id=rig.name, tenant="acme")
    assert (await rig.cli("run", rig.name, "--id", rig.name)).stdout == "hi\n"
    for arguments, why in [
        (["--id", f"{rig.name}x"], "no task"),
        (["--id", rig.name, "--tenant", "other"], "another tenant"),
        (["hi", "--id", ""], "empty"),
        (["hi", "--wait", "--detach"], "give one of them"),
    ]:
        ran = await rig.cli("run", rig.name, *arguments)
        assert (ran.returncode, why in ran.stderr) == (2, True), ran.stderr
    assert await rig.column("tasks", "trace_id") == [rig.name]


@pytest.mark.services
async def test_42_is_text_for_a_fork_or_a_served_team_that_takes_text(rig):
    await rig.run('input_schema: string\nflow: [{tool: echo, input: {value: "{{ input }}"}}]', "one")
    forked = await rig.cli("fork", rig.tasks[-1].id, "--from", "echo", "--input", "42", "--json")
    assert orjson.loads(forked.stdout)["data"] == "42"
    await rig.known()
    for text in ("42", "25000000000000000001"):
        assert orjson.loads((await rig.cli("run", rig.name, text, "--json")).stdout)["data"] == text

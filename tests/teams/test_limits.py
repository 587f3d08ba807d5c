"""Each stated limit, from both sides, in processes whose memory and CPU time are capped."""

import resource
import subprocess
import sys

import pytest
from rig import until, write_team

from retinue import RetinueError
from retinue.schemas.envelope import WORKFLOW_TYPE
from retinue.schemas.limits import KIB, MIB
from retinue.testing import Gate, Reply


def capped(mib, seconds):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (mib * MIB,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (seconds,) * 2)

    return cap


def check(folder):
    command = [sys.executable, "-m", "retinue", "check", folder]
    return subprocess.run(command, preexec_fn=capped(500, 30), capture_output=True, text=True)


def aliases(levels):
    rows = [f"  - &l{n} [{', '.join([f'*l{n - 1}' if n else 'x'] * 10)}]" for n in range(levels)]
    return "\n".join(["flow: [{tool: echo}]\noutput:", *rows])


def nested(levels):
    return "[" * levels + "]" * levels


@pytest.mark.parametrize(
    ("within", "past", "limit"),
    [
        (*(f"flow: [{{tool: echo}}]\n# {'x' * size}" for size in (255 * KIB, 256 * KIB)), "256 KiB"),
        (aliases(4), aliases(12), "256 KiB"),
        (*(f"flow: [{{tool: echo}}]\noutput: {nested(levels)}" for levels in (31, 32)), "32 levels"),
        (*(f"flow: [{{tool: echo}}]\noutput: {nested(levels)}" for levels in (1, 100_000)), "32 levels"),
    ],
    ids=["size", "aliases", "nesting", "bottomless"],
)
@pytest.mark.slow
def test_a_team_file(tmp_path, within, past, limit):
    assert check(write_team(tmp_path, within)).returncode == 0
    refused = check(write_team(tmp_path, past))
    assert (refused.returncode, limit in refused.stderr) == (2, True)


@pytest.mark.slow
def test_sub_teams_nest_eight_deep_and_cannot_multiply(tmp_path):
    for level in range(9):
        (folder := tmp_path / str(level)).mkdir()
        write_team(
            folder,
            f"flow: [{{team: ../{level + 1}}}]" if level < 8 else "flow: [{tool: echo}]",
            name=f"t{level}",
        )
    assert check(tmp_path / "1").returncode == 0
    assert "more than 8 deep" in check(tmp_path / "0").stderr

    for level in range(1, 8):
        steps = ", ".join(f"{{team: ..{'/.' * n}/{level + 1}}}" for n in range(20))
        write_team(tmp_path / str(level), f"flow: [{steps}]", name=f"t{level}")
    assert "768 KiB" in check(tmp_path / "1").stderr


TEAM = """
agents: [{name: a, llm: {max_tokens: 100000}, retries: 0}, {name: b}]
flow:
  - switch:
      - {when: input.result, then: [{tool: text, input: "{{ input.result }}"}]}
      - {when: input.reply, then: [{agent: a}]}
      - {when: input.items, then: [{for_each: "range(input.items)", concurrency: 1, do: [{fail: begun}]}]}
      - {when: input.wide, then: [{for_each: "range(input.wide)", concurrency: 999, do: [{agent: b}]}]}
      - when: input.work
        then:
          - tool: echo
            input: "{% for a in range(input.work) %}{% for b in range(input.work) %}{% endfor %}{% endfor %}"
      - {when: input.text, then: [{tool: echo, input: "{{ [input.text is matching('^(a+)+$')] }}"}]}
      - when: input.joined
        then:
          - {for_each: "range(input.joined)", concurrency: 2, do: [{tool: text, input: 15000000}]}
          - {tool: echo, input: done}
      - {when: input.ask, then: [{tool: human.ask, input: Which}]}
output: "{{ previous | length }}"
input_schema:
  {result?: int, reply?: int, items?: int, wide?: int, work?: int, text?: string, joined?: int, ask?: bool}
"""


@pytest.mark.services
@pytest.mark.slow
async def test_a_running_task(rig, model):
    gate = Gate()
    model.script("a", "x" * 255 * KIB, "x" * 256 * KIB)
    model.always("b", Reply("ok", gate=gate))
    rig.write(TEAM, "@tool(effect='read')\ndef text(size: int) -> str: return 'x' * size")
    worker = rig.spawn("worker", rig.folder, preexec_fn=capped(3000, 120))

    async def outcome(**input):
        envelope = await (await rig.client.start(rig.name, input)).result()
        return envelope.error.message if envelope.error else envelope.data

    assert await outcome(result=16 * MIB - 2) == 16 * MIB - 2
    assert "the limit is 16 MiB" in await outcome(result=16 * MIB - 1)
    assert await outcome(reply=1) == 255 * KIB
    assert "the limit is 256 KiB" in await outcome(reply=1)
    assert await outcome(items=10_000) == "begun"
    assert "the limit is 10,000" in await outcome(items=10_001)
    assert await outcome(work=300) == 0
    assert "1,000,000" in await outcome(work=9000)
    assert await outcome(text="a" * 100_000 + "!") == 1
    assert await outcome(joined=4) == 4
    assert "64 MiB" in await outcome(joined=5)

    wide = await rig.client.start(rig.name, {"wide": 140})
    await until(lambda: gate.waiting == 128)
    assert len((await wide.status()).steps) == 128
    gate.open()
    assert (await wide.result()).data == 140

    hold = await rig.hold(await rig.start({"ask": True}))
    with pytest.raises(RetinueError, match="64 KiB"):
        await rig.answer(hold, "resolve", data="x" * (64 * KIB - 1))
    await rig.answer(hold, "resolve", data="x" * (64 * KIB - 2))
    assert (await rig.result()).data == 64 * KIB - 2
    assert worker.poll() is None


async def test_an_input_from_a_client_that_checks_nothing(rig):
    await rig.serve("flow: [{tool: echo, input: ok}]")
    temporal = await rig.temporal()

    async def code(input):
        id = f"{rig.name}-{len(str(input))}"
        await temporal.start_workflow(
            WORKFLOW_TYPE, {"input": input}, id=id, task_queue=f"retinue.{rig.name}"
        )
        error = (await (await rig.client.task(id)).result()).error
        return error and error.code

    assert [await code("x" * (512 * KIB - n)) for n in (2, 1)] == [None, "too_large"]
    assert [await code(eval(nested(levels))) for levels in (32, 33)] == [None, "too_large"]


async def test_the_default_budget_is_a_million_tokens(rig, model):
    model.always("a", Reply("ok", tokens=(1, 333_000)))
    team = "agents: [{name: a, llm: {max_tokens: 333000}}]\n"
    team += "flow: [{for_each: input, concurrency: 1, do: [{agent: a}]}]"
    assert (await rig.run(team, [1, 2, 3])).status == "success"
    assert "of its 1,000,000 tokens" in (await (await rig.start([1, 2, 3, 4])).result()).error.message


async def test_no_workflow_id_is_longer_than_temporals_databases_hold(rig):
    rig.write_other("b" * 50, "flow: [{tool: echo}]")
    await rig.serve(f"subscribe: {rig.name}\nflow: [{{team: {'b' * 50}/}}]")
    with pytest.raises(RetinueError, match="the id is 201 bytes, and the limit is 200"):
        await rig.start(id="长" * 67)
    assert (await (await rig.start(1, id=rig.name.ljust(200, "x"))).result()).data == 1
    await until(lambda: rig.client.routes())
    sent = [await rig.client.publish(rig.name, 2, id="长" * 150 + end) for end in "ab"]
    ids = {it.receipts[0].receiver_trace_id for it in sent}
    assert [(await (await rig.client.task(id)).result()).data for id in ids] == [2, 2]
    children = await rig.column("events", "JSONExtractString(facts, 'workflow_id')", "kind = 'team_started'")
    assert [240 < len(it.encode()) <= 255 for it in children] == [True] * 3

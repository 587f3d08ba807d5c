"""`run_team(..., in_memory=True)`."""

from dataclasses import replace

import pytest
from rig import write_team

from retinue import RetinueError
from retinue.simulator import Simulation, run_virtually
from retinue.testing import Call
from retinue.workflows.steps import step_events

PAY = "@tool\ndef pay(order: str) -> str:\n    time.sleep(0.05)\n    return f'paid {did(order)}'"


@pytest.fixture
def retinue_settings(retinue_settings, tmp_path):
    """Any service that started would leave files in this home."""
    yield replace(retinue_settings, home=tmp_path / "home")
    assert not (tmp_path / "home").exists()


def test_real_tools_and_an_approval_work_with_no_service(run_team, model, tmp_path):
    write_team(tmp_path, "agents: [{name: a, tools: [{tool: pay, approval: true}]}]\nflow: [{agent: a}]", PAY)
    model.script("a", Call("pay", order="A-1"), lambda request: request.body["messages"][-1]["content"])
    envelope = run_team(tmp_path, on_hold=lambda _: "approve", in_memory=True)
    assert (envelope.data, envelope.meta.tokens) == ("paid 1", model.tokens)


def test_a_wait_of_three_days_is_skipped(run_team, tmp_path):
    write_team(tmp_path, "holds: {timeout: 3d}\nflow: [{approval: Pay?}, {tool: pay, input: A-1}]", PAY)
    envelope = run_team(tmp_path, on_hold=lambda _: None, in_memory=True)
    assert (envelope.status, envelope.meta.rejection.decision) == ("rejected", "timeout")
    assert envelope.meta.latency_ms // 3_600_000 == 72


def test_a_workflow_that_does_not_replay_is_reported_and_not_waited_for(tmp_path, monkeypatch):
    write_team(tmp_path, "flow: [{tool: echo, input: x}, {approval: Go?}]")

    async def main():
        async with Simulation() as simulation, simulation.client.worker(tmp_path):
            task = await simulation.client.start("t")
            await simulation.result_or_holds(task)
            monkeypatch.setattr(step_events, "Frame", None)
            async with simulation.failing_on_a_stall():
                simulation.server.replay_all()
                await task.result()

    with pytest.raises(RetinueError, match=r"is stuck: .* its replay differs"):
        run_virtually(main())


async def test_a_simulation_refuses_a_real_clock():
    with pytest.raises(RetinueError, match="needs virtual time"):
        Simulation()


def test_an_answer_of_the_wrong_type_is_named(run_team, tmp_path):
    write_team(tmp_path, "flow: [{approval: Pay?}]")
    with pytest.raises(TypeError, match='returned True; return a decision such as "approve"'):
        run_team(tmp_path, on_hold=lambda _: True, in_memory=True)

import pytest
from rig import until

from retinue.testing import Gate, HttpReply, Reply

REFUSE = """
@tool(effect="read")
def refuse(value):
    if value == "bad":
        raise ToolError("no such thing")
    return value
"""


async def test_each_step_gets_the_result_before_and_a_lone_expression_keeps_its_type(rig, model):
    model.script("a", "five")
    envelope = await rig.run(
        """
        flow:
          - {id: first, tool: echo, input: {value: "{{ input.n + 1 }}"}}
          - agent: a
          - {id: skipped, tool: echo, when: first > 100, input: {value: 0}}
        output: {n: "{{ first }}", text: "n is {{ first }}", last: "{{ previous }}", gone: "{{ skipped }}"}
        """,
        {"n": 4},
    )
    assert envelope.data == {"n": 5, "text": "n is 5", "last": "five", "gone": None}
    assert model.requests[0].input == "5"


@pytest.mark.parametrize(("n", "expected"), [(20, "large"), (5, "small"), (0, 0)])
async def test_switch_takes_the_first_true_case_or_passes_the_result_on(rig, n, expected):
    team = """
        flow:
          - switch:
              - {when: input > 10, then: [{tool: echo, input: large}]}
              - {when: input > 1, then: [{tool: echo, input: small}]}
    """
    assert (await rig.run(team, n)).data == expected


@pytest.mark.services
async def test_for_each_keeps_input_order_and_its_concurrency(rig, model):
    gate = Gate()
    model.always("a", lambda request: Reply(f"<{request.input}>", gate=gate if request.input < "2" else None))
    await rig.serve("flow: [{for_each: input, concurrency: 2, do: [{agent: a}]}]")
    task = await rig.start([0, 1, 2, 3])
    await until(lambda: gate.waiting == 2)
    assert (await task.status()).steps == ["for_each[0]/a", "for_each[1]/a"]
    gate.open()
    assert (await task.result()).data == ["<0>", "<1>", "<2>", "<3>"]


async def test_a_tolerated_failure_is_none_and_is_listed(rig):
    envelope = await rig.run(
        """
        flow:
          - parallel: [{id: x, tool: refuse, input: bad}, {id: y, tool: refuse, input: good}]
            tolerate: 1
        """,
        tools=REFUSE,
    )
    failure = {"step": "x", "code": "tool_error", "message": "`refuse` failed: no such thing"}
    assert envelope.data == {"x": None, "y": "good", "failures": [failure]}


async def test_one_failure_too_many_fails_the_step(rig):
    team = "flow: [{for_each: input, tolerate: 1, do: [{tool: refuse}]}]"
    assert (await rig.run(team, ["bad", "ok", "bad"], REFUSE)).error.code == "tool_error"


async def test_a_failed_branch_lets_its_sibling_finish_its_call_and_start_no_other(rig, model):
    gate = Gate()
    model.script("slow", Reply("late", gate=gate))
    model.script("a", HttpReply(400, "no"))
    await rig.serve("""
        agents: [{name: a}, {name: slow}]
        flow: [{parallel: [[{agent: slow}, {tool: echo}], {agent: a}]}]
    """)
    task = await rig.start()
    await until(lambda: rig.rows("model_calls"))
    gate.open()
    assert (await task.result()).meta.tokens == model.tokens > 0
    assert await rig.rows("tool_calls") == []


@pytest.mark.parametrize(("goal", "data", "code"), [(3, 3, None), (9, None, "loop_limit")])
async def test_repeat_runs_until_its_condition_or_its_max(rig, goal, data, code):
    team = """
        flow:
          - {repeat: [{tool: echo, input: "{{ previous + 1 }}"}], input: 0, until: previous == input, max: 4}
    """
    envelope = await rig.run(team, goal)
    assert (envelope.data, envelope.error and envelope.error.code) == (data, code)


async def test_finally_sees_a_failure_and_cannot_change_it(rig):
    envelope = await rig.run(
        """
        flow: [{fail: "no {{ input }}"}]
        finally:
          - {tool: note, input: "{{ outcome.status }}"}
          - fail: again
        """,
        "way",
        tools="@tool\ndef note(text: str): did(text)",
    )
    assert (envelope.error.code, envelope.error.message) == ("flow_failed", "no way")
    assert rig.effects == ["failed"]
    assert envelope.meta.warnings == ["`finally` failed with flow_failed: again"]


async def test_data_is_never_rendered_a_second_time(rig, model):
    model.script("a", "{{ 7 * 7 }} ${HOME}")
    team = 'flow: [{agent: a, input: "Say {{ input }}"}, {tool: echo, input: "<{{ previous }}>"}]'
    assert (await rig.run(team, "{{ 6 * 7 }}")).data == "<{{ 7 * 7 }} ${HOME}>"
    assert model.requests[0].input == "Say {{ 6 * 7 }}"


@pytest.mark.services
@pytest.mark.parametrize(
    "template",
    [
        "{{ input.missing }}",
        "{{ 1 / (input.n | length - 3000) }}",
        "{% for a in input.n %}" * 3 + "{% endfor %}" * 3,
    ],
)
async def test_a_bad_or_endless_expression_fails_the_task_and_wedges_nothing(rig, template):
    envelope = await rig.run(f'flow: [{{tool: echo, input: "{template}"}}]', {"n": list(range(3000))})
    assert envelope.error.code == "expression_error"


async def test_too_many_items_are_refused_before_any_runs(rig):
    envelope = await rig.run("flow: [{for_each: input, do: [{tool: echo}]}]", [0] * 10_001)
    assert envelope.error.code == "too_large"
    assert "10,000" in envelope.error.message
    assert await rig.rows("tool_calls") == []


async def test_a_cancel_that_comes_just_as_a_task_continues_as_new_is_not_lost(restless, monkeypatch):
    """With the ledger down, the last thing that a run waits for is the start of a `Delivery`."""
    server, deliver = restless.simulation.server, restless.simulation.server.deliver
    await restless.serve("flow: [{for_each: 'range(8)', concurrency: 1, do: {tool: echo}}]")

    def with_a_cancel(run, job):
        deliver(run, job)
        if job.HasField("resolve_child_workflow_execution_start"):
            server.request_cancel(run)
            monkeypatch.undo()

    monkeypatch.setattr(server, "deliver", with_a_cancel)
    monkeypatch.setattr(restless.simulation.database, "is_down", True)
    assert (await (await restless.start()).result()).status == "cancelled"

"""Large values, wide flows, and histories that would outgrow one run."""

import pytest

from retinue.testing import Call

TEXT = '@tool(effect="read")\ndef text(size: int, salt: int = 0) -> str: return str(salt) + "x" * (size - 1)'

FIFTY_BRANCHES = """
    budget: {tokens: 10000000}
    flow:
      - for_each: range(50)
        concurrency: 50
        do: [{parallel: [{agent: a}, {tool: echo}], input: "{{ item }}{{ input }}"}]
    output: "{{ previous | map(attribute='a') }}"
"""


@pytest.mark.services
async def test_a_five_megabyte_result_travels_by_reference(rig, model):
    model.script("a", Call("text", size=5_000_000), "seen")
    team = """
        agents: [{name: a, tools: [text]}]
        flow: [{agent: a}, {tool: text}, {tool: echo, input: "{{ previous }}!"}]
    """.replace("{tool: text}", "{tool: text, input: 5000000}")
    envelope = await rig.run(team, tools=TEXT)
    assert envelope.data == "0" + "x" * 4_999_999 + "!"
    assert "Shortened from 4.8 MiB" in model.requests[1].text
    assert sum(event.ByteSize() for event in await rig.history_events(envelope.trace_id)) < 500_000


@pytest.mark.services
async def test_a_result_past_the_limit_is_refused_by_name(rig):
    envelope = await rig.run("flow: [{tool: text}]", 17 * 2**20, TEXT)
    assert envelope.error.code == "too_large"
    assert "16 MiB" in envelope.error.message


@pytest.mark.services
async def test_fifty_branches_with_large_inputs_do_not_overflow_a_workflow_task(rig, model):
    model.always("a", "ok")
    assert (await rig.run(FIFTY_BRANCHES, "y" * 60_000)).data == ["ok"] * 50


@pytest.mark.services
@pytest.mark.slow
async def test_two_hundred_turns_of_twenty_kilobytes_finish(rig, model):
    model.script("a", *(Call("text", size=20_000, salt=n) for n in range(200)), "done")
    team = """
        budget: {tokens: 9000000}
        agents: [{name: a, tools: [text], max_turns: 201, llm: {context_tokens: 48000}}]
        flow: [{agent: a}]
    """
    envelope = await rig.run(team, tools=TEXT)
    assert (envelope.data, envelope.meta.tokens) == ("done", model.tokens)
    assert len(await rig.histories(envelope.trace_id)) > 1


@pytest.mark.services
async def test_a_task_continues_as_new_anywhere_and_does_each_thing_once(restless, model):
    def act_twice(request):
        rounds = request.text.count('"role":"tool"')
        return Call("mark", what=f"{request.input}.{rounds}") if rounds < 2 else request.input

    model.always("a", act_twice)
    envelope = await restless.run(
        """
        agents: [{name: a, tools: [mark]}]
        flow:
          - for_each: range(3)
            concurrency: 2
            do:
              - repeat:
                  - {id: n, tool: echo, input: "{{ previous + 1 }}"}
                  - parallel:
                      - {agent: a, input: "{{ item }}.{{ n }}"}
                      - switch: [{when: n == 2, then: [{tool: mark, input: "second of {{ item }}"}]}]
                  - {tool: echo, input: "{{ n }}"}
                input: 0
                until: n == 2
                max: 2
              - {tool: echo, input: "{{ a }}"}
        finally: [{for_each: range(4), concurrency: 1, do: [{tool: mark}]}]
        """,
        tools="@tool\ndef mark(what): return did(what)",
    )
    assert envelope.data == ["0.2", "1.2", "2.2"]
    assert len(restless.effects) == len(set(restless.effects)) == 3 * 2 * 2 + 3 + 4
    assert len(await restless.histories(envelope.trace_id)) > 5
    assert await restless.column("tasks", "input_tokens + output_tokens") == [model.tokens]


async def test_a_state_too_large_for_a_payload_still_continues(restless):
    team = """
        flow:
          - for_each: range(30)
            concurrency: 30
            do: [{id: kept, tool: text, input: {size: 60000}}, {tool: echo, input: "{{ kept | length }}"}]
    """
    assert (await restless.run(team, tools=TEXT)).data == [60_000] * 30


@pytest.mark.slow
async def test_fifty_open_branches_with_large_inputs_continue_as_new(rig, model):
    """Each keeps its input in its steps' frames and in its agent's transcript, which comes to over 12 MiB."""
    model.always("a", "ok")
    await rig.serve(FIFTY_BRANCHES)
    task = await rig.start("y" * 60_000)
    assert (await task.result()).data == ["ok"] * 50
    assert await rig.runs(task.id) > 1

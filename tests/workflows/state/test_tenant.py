"""The name `tenant` in expressions."""

import pytest
from rig import write_team

from retinue import load_team
from retinue.teams.problems import TeamError
from retinue.testing import Call

MARK = """
@tool
def mark(customer: str) -> None:
    did(customer)
"""


async def test_every_expression_of_a_task_and_its_sub_team_reads_the_tenant(rig, model):
    rig.write_other("below", "flow: [{tool: echo, input: 'below {{ tenant }}'}]")
    model.script("a", Call("mark", customer="grace"), "Done.")
    team = """
        exclusive: tenant
        agents: [{name: a, instructions: 'Serve {{ tenant }}.', tools: [{tool: mark, bind: {customer: tenant}}]}]
        flow:
          - {agent: a, when: tenant == 'ada'}
          - {id: below, team: below}
          - {id: each, for_each: '[1]', do: {tool: echo, input: '{{ tenant }} {{ item }}'}}
        output: ['{{ tenant }}', '{{ below }}', '{{ each[0] }}']
    """
    envelope = await rig.run(team, {"tenant": "grace"}, MARK, tenant="ada")
    assert (envelope.data, rig.effects) == (["ada", "below ada", "ada 1"], ["ada"])
    assert "Serve ada." in model.requests[0].text


async def test_a_step_named_tenant_keeps_the_name_even_when_it_is_skipped(rig, model):
    model.script("tenant", "the lodger")
    await rig.serve("""
        agents: [{name: tenant}]
        flow: [{agent: tenant, when: input}]
        output: {said: '{{ tenant }}'}
    """)
    results = [(await (await rig.start(it, tenant="ada")).result()).data for it in (True, False)]
    assert results == [{"said": "the lodger"}, {"said": None}]


async def test_a_loop_variable_named_tenant_keeps_the_name(rig):
    team = "flow: [{tool: echo, input: '{% for tenant in input %}{{ tenant }} {% endfor %}of {{ tenant }}'}]"
    assert (await rig.run(team, ["x", "y"], tenant="ada")).data == "x y of ada"


@pytest.mark.parametrize(
    ("team", "remedy"),
    [
        ("flow: [{tool: echo, input: '{{ tenant }}'}, {id: tenant, tool: echo}]", "has not finished yet"),
        ("agents: [{name: tenant}]\nflow: [{id: b, agent: tenant}]\noutput: '{{ tenant }}'", "use the `id`"),
        (
            "agents: [{name: tenant}, {name: a}]\nflow: [{handoff: [tenant, a]}]\noutput: '{{ tenant }}'",
            "rename it",
        ),
    ],
)
def test_check_never_gives_the_tasks_tenant_where_the_team_has_the_name(tmp_path, team, remedy):
    with pytest.raises(TeamError, match=f"`tenant` cannot be read here.*{remedy}"):
        load_team(write_team(tmp_path, team))


async def test_an_answer_that_depends_on_the_tenant_is_cached_for_that_tenant_alone(rig, model):
    model.always("a", lambda _: f"answer {len(model.requests)}")
    await rig.serve("agents: [{name: a, cache: {}, instructions: 'Serve {{ tenant }}.'}]\nflow: [{agent: a}]")
    answers = [(await (await rig.start("Hi", tenant=it)).result()).data for it in ("ada", "grace", "ada")]
    assert answers == ["answer 1", "answer 2", "answer 1"]


@pytest.mark.parametrize(
    ("first_step", "meant"),
    [
        ("", "ada"),
        ("{id: tenant, tool: echo}, ", "the lodger"),
        ("{id: tenant, tool: echo, when: not input}, ", "nobody"),
    ],
    ids=["task", "step", "skipped step"],
)
async def test_a_review_and_its_repair_read_what_the_author_read(rig, model, first_step, meant):
    model.script("a", "Wrong.", Call("mark"), "Right.")
    model.script("judge", {"passed": False, "reason": "It is wrong."})
    team = """
        agents:
          - {name: a, tools: [{tool: mark, bind: {customer: tenant or 'nobody'}}]}
          - {name: judge, instructions: "Judge for {{ tenant or 'nobody' }}."}
        flow: [FIRST{agent: a, review: {agent: judge}}]
    """
    hold = await rig.held(team.replace("FIRST", first_step), "the lodger", MARK, tenant="ada")
    await rig.answer(hold, "approve")  # A repair asks before each new write.
    envelope = await rig.result()
    assert f"Judge for {meant}." in model.requests_of("judge")[0].text
    assert ([it.data for it in envelope.meta.repairs], rig.effects) == (["Right."], [meant])

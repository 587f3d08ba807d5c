"""A team in Python is the same team as in YAML."""

import orjson
import pytest
from rig import write_team

from retinue import Agent, Team, TeamError, load_team, parallel, supervisor, tool

PYTHON = """\
from typing import Literal
from pydantic import BaseModel, Field
from retinue import *
from tools import echo

class Line(BaseModel):
    "A docstring is no part of the schema."
    text: str

class Finding(BaseModel):
    risk: Literal["low", "high"]
    score: float = Field(le=1)
    tags: list[str]
    lines: list[Line]
    note: str | None = None

finder = Agent("finder", "Finds.", output_schema=Finding, tools=[grant(echo, bind={"value": "input"})])
lead, judge = Agent("lead"), Agent("judge")
team = Team(
    "t",
    input_schema=str,
    llm="openai:gpt-6.1-terra",
    flow=chain(
        ask(finder, validator=judge),
        parallel(echo, [call(echo, id="twice", input="x"), lead]),
        switch(("finder.risk == 'high'", approval("Go?", timeout="1h")), otherwise=fail("no")),
        for_each("finder.tags", repeat(handoff(finder, lead, id="peers"), until="true", max=2)),
        supervisor(lead, [finder, subteam("sub")], id="boss"),
        publish("found.it"),
    ),
    finally_=call("echo", input="bye"),
)
"""
YAML = """\
team: t
input_schema: string
llm: openai:gpt-6.1-terra
tool_files: [tools.py]
agents:
- name: finder
  description: Finds.
  tools: [{tool: echo, bind: {value: input}}]
  output_schema:
    risk: [low, high]
    score: {json_schema: {maximum: 1, type: number}}
    tags: list[string]
    lines: [{text: string}]
    note?: string
- {name: judge}
- {name: lead}
flow:
- {agent: finder, validator: judge, id: found}
- parallel: [{tool: echo, input: y}, [{id: twice, tool: echo, input: x}, {agent: lead}]]
- switch: [{when: "found.risk == 'high'", then: [{approval: "Go?", timeout: 1h}]}, {else: [{fail: "no"}]}]
- {for_each: found.tags, do: [{repeat: [{id: peers, handoff: [finder, lead]}], until: "true", max: 2}]}
- {id: boss, supervisor: lead, workers: [finder, {team: sub}]}
- publish: found.it
finally: [{tool: echo, input: bye}]
"""


def test_the_builder_gives_the_same_definition_as_yaml(tmp_path):
    (tmp_path / "sub").mkdir()
    write_team(tmp_path / "sub", "flow: [{tool: echo}]", name="sub")
    write_team(tmp_path, "")
    (tmp_path / "team.yaml").write_text(YAML)
    python = PYTHON.replace("validator=judge", "validator=judge, id='found'").replace('"finder.', '"found.')
    (tmp_path / "team.py").write_text(python.replace("parallel(echo,", "parallel(call(echo, input='y'),"))
    built, written = (load_team(tmp_path / name).definition for name in ("team.py", "team.yaml"))
    assert built.model_dump() == written.model_dump()
    assert built.version == written.version


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (
            "a = Agent('a', retires=1)\nteam = Team('t', a)",
            ":2: unknown key `retires`; did you mean `retries`?",
        ),
        ("team = Team('t', [\nAgent('a'),\nask('b')])", ":4: unknown agent `b`"),
        ("team = Team('t', [Agent('a'), Agent('a')])", "two agents are named `a`"),
        ("team = Team('t', print)", ":2: `print` is not a tool"),
        ("team = Team('t', ask(Agent('a'), input={1, 2}))", "give only JSON data"),
        ("x = 1", ":1: the file builds no teams"),
        ("team = Team('t')", ":2: TypeError"),
    ],
)
def test_a_mistake_has_its_line(tmp_path, code, said):
    (tmp_path / "team.py").write_text(f"from retinue import *\n{code}")
    with pytest.raises(TeamError) as refused:
        load_team(tmp_path)
    assert said in str(refused.value)


@pytest.mark.services
async def test_run_takes_a_python_file_with_a_sub_team_and_the_client_takes_an_object(rig, model):
    (rig.folder / "team.py").write_text(
        "from retinue import *\n@tool(effect='read')\ndef double(n: int) -> int: return 2 * n\n"
        f"inner = Team('{rig.name}-inner', double)\nteam = Team('{rig.name}', [inner, double])"
    )
    assert orjson.loads((await rig.cli("run", "team.py", "3", "--json")).stdout)["data"] == 12
    model.script("a", "hello")
    team = Team(rig.name, Agent("a"), llm="s:m", providers={"s": {"base_url": model.url}})
    assert (await rig.client.run(team)).data == "hello"


def test_a_list_or_one_item_means_what_it_seems_to():
    a, b = Agent("a", output_schema=list[str]), Agent("b")
    team = load_team(Team("t", [parallel([a, b]), supervisor(a, "b")], agents=a)).definition.team
    assert (len(team.flow[0].parallel), team.flow[1].workers) == (2, ["b"])
    assert team.agents[0].output_schema == "list[string]"


def charge_undone_by(undo):
    @tool(undo=undo)
    def charge() -> None: ...

    return charge


def test_an_undo_is_never_replaced_by_another_tool_of_its_name():
    @tool("cancel")
    def cancel_the_charge() -> None: ...

    @tool("cancel")
    def cancel_the_account() -> None: ...

    charge = charge_undone_by(cancel_the_charge)
    assert load_team(Team("t", [charge, cancel_the_charge])).tools["cancel"].function is cancel_the_charge
    with pytest.raises(TeamError, match="two tools are named `cancel`"):
        load_team(Team("t", [charge, cancel_the_account]))


def test_an_isolated_undo_has_to_be_in_a_file():
    @tool(isolated=True)
    def refund() -> None: ...

    with pytest.raises(TeamError, match="`refund` is isolated, and another process cannot load it"):
        load_team(Team("t", charge_undone_by(refund)))

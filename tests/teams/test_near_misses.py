import pytest
from rig import write_team

from retinue import TeamError
from retinue.teams.load import load_team


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("agents: [{name: a, retries: true}]", "`retries` is true, which is read as 1; write 1"),
        ("agents: [{name: a, vision: yes}]", '`vision` is "yes", which is read as true; write true'),
        ("budget: {usd: '0.5'}", '`usd` is "0.5", which is read as 0.5; write 0.5'),
        (
            "flow: [{for_each: input, tolerate: '2', do: [{agent: a}]}]",
            '`tolerate` is "2", which is read as 2',
        ),
    ],
)
def test_check_warns_of_a_value_that_the_json_schema_would_refuse(tmp_path, body, said):
    body += "" if "flow" in body else "\nflow: [{agent: a}]"
    [warning] = [str(it) for it in load_team(write_team(tmp_path, body)).warnings if "is read as" in str(it)]
    assert said in warning and "team.yaml:1" in warning


def test_a_tool_that_takes_another_frameworks_context_is_told_so(tmp_path):
    tools = "from pydantic_ai import RunContext\n@tool\ndef alert(ctx: RunContext[str]): pass"
    with pytest.raises(TeamError, match="`ctx` is a `RunContext`, which only its own framework can give"):
        load_team(write_team(tmp_path, "flow: [{tool: alert}]", tools))

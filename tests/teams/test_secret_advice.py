"""`check` says where a `sensitive` value is sent to a model."""

import pytest
from rig import write_team

from retinue import load_team

TOOLS = """
@tool(effect="read")
def login(token: str) -> str: ...

@tool(effect="read", sensitive=True)
def vault() -> str: ...
"""
SAFE = "{agent: a, input: '{{ input.question }}'}"


def advice(folder, flow, agent="", more=""):
    (folder / "sub").mkdir()
    write_team(folder / "sub", "flow: [{agent: a}]", name="sub")
    body = f"""
        flow: [{flow}]
        agents: [{{name: a, {agent}}}, {{name: b}}]
        {more}
        input_schema: {{question: string, token: string, users: [{{name: string, pin: string}}]}}
        sensitive: [input.token, input.users.pin]
        silence: [unused, small_flow]
    """
    return load_team(write_team(folder, body, TOOLS)).warnings


def test_the_whole_input_takes_the_secret_to_the_model(tmp_path):
    assert str(advice(tmp_path, "{agent: a}")[0]).partition("team.yaml:")[2] == (
        "1: warning: `input.token` is sent to the model of `a`, since `sensitive` masks only what is recorded; "
        "give the step an `input` without it, and pass it to tools with `bind`, or write `silence: [secret_in_prompt]`"
    )


@pytest.mark.parametrize(
    ("flow", "agent", "more", "line", "secret"),
    [
        ("{agent: a, input: 'Use {{ input.token | upper }}.'}", "", "", 1, "`input.token`"),
        ("{agent: a, input: {all: '{{ input.users }}'}}", "", "", 1, "`input.users.pin`"),
        (
            "{agent: a, input: '{% for u in input.users %}{{ u.pin }}{% endfor %}'}",
            "",
            "",
            1,
            "`input.users.pin`",
        ),
        ("{for_each: input.users, do: {agent: a}}", "", "", 1, "`input.users.pin`"),
        (
            "{input: {t: '{{ input.token }}'}, parallel: [{agent: a, input: '{{ args.t }}'}]}",
            "",
            "",
            1,
            "`input.token`",
        ),
        ("{supervisor: a, workers: [b], input: '{{ input.token }}'}", "", "", 1, "`input.token`"),
        ("{handoff: [a, b], input: '{{ input.token }}'}", "", "", 1, "`input.token`"),
        ("{team: sub, input: '{{ input.token }}'}", "", "", 1, "`input.token`"),
        ("{tool: vault}, {agent: a}", "", "", 1, "the result of `vault`"),
        (SAFE, "instructions: '{{ input.token }}'", "", 2, "`input.token`"),
        (SAFE, "output_schema: {pick: {one_of: '[input.token]'}}", "", 2, "`input.token`"),
        (SAFE, "", "fallback: b", 3, "`input.token`"),
    ],
)
def test_a_secret_is_followed_to_the_model(tmp_path, flow, agent, more, line, secret):
    found = [
        (warning.line, warning.problem.partition(" is sent")[0])
        for warning in advice(tmp_path, flow, agent, more)
    ]
    assert (line, secret) in found


@pytest.mark.parametrize(
    ("flow", "agent"),
    [
        (SAFE, "tools: [{tool: login, bind: {token: input.token}}]"),
        ("{tool: login}, {agent: a}", ""),
        ("{agent: a, input: \"{{ input.users | map(attribute='name') }} {{ input.token | length }}\"}", ""),
        ("{agent: a, input: \"{{ 'known' if input.token else 'new' }}\"}", ""),
        ("{for_each: input.users, do: {agent: a, input: '{{ item.name }}'}}", ""),
    ],
)
def test_a_secret_that_is_kept_from_the_model_gets_no_advice(tmp_path, flow, agent):
    assert advice(tmp_path, flow, agent) == []

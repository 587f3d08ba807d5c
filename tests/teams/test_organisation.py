"""`check` on teamwork: what it refuses, and what it only advises."""

import pytest
from rig import write_team

from retinue import TeamError, load_team

TOOLS = "@tool\ndef pay(amount: str): ...\n@tool(effect='idempotent')\ndef send(text: str): ..."


def agents(*names):
    return f"agents: [{', '.join(name if '{' in name else f'{{name: {name}}}' for name in names)}]\n"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (agents("a") + "flow: [{agent: a, validator: a}]", "`a` has two parts in this step"),
        (agents("a", "b") + "flow: [{supervisor: a, workers: [b, c]}]", "unknown agent `c`"),
        (
            agents("{name: a, tools: [pay]}", "b") + "flow: [{supervisor: a, workers: [b]}]",
            "only plans and merges",
        ),
        (agents("a", "{name: b, tools: [pay]}") + "flow: [{agent: a, validator: b}]", "`b` only judges"),
        (
            agents("a", "{name: b, output_schema: {ok: bool}}") + "flow: [{agent: a, review: {agent: b}}]",
            "a verdict",
        ),
        (agents("a", "b") + "flow: [{agent: a, review: {agent: b, risk: output.x}}]", "text"),
        (agents("a", "b") + "flow: [{agent: a, review: {agent: b, rates: {low: 5}}}]", "`low` cannot be `5`"),
        ("flow: [{team: .}]", "this team is part of itself"),
        ("flow: [{team: missing}]", ":1: there is no team file at"),
        ("flow: [{team: sub, input: {m: 1}}]", "`sub` needs `n`"),
        ("flow: [{team: sub}, {tool: echo, input: '{{ sub.totl }}'}]", "did you mean `total`?"),
        ("team: sub\nflow: [{team: sub}]", "two teams are named `sub`"),
        ("budget: {usd: 1}\nflow: [{team: sub}]", "`scripted:free` has no known price"),
        ("flow: [{publish: 'a.*'}]", "`a.*` is not a topic"),
        ("subscribe: ['a.#']\nflow: [{tool: echo}]", "`*` stands for one word"),
        ("subscribe: [{topic: a, when: input.x}]\nflow: [{tool: echo}]", "`input`"),
        ("fallback: nobody\nflow: [{tool: echo}]", ":1: unknown agent `nobody`"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, body, said):
    (tmp_path / "sub").mkdir()
    below = "llm: scripted:free\ninput_schema: {n: int}\nflow: [{agent: a}]\noutput: {total: 1}"
    write_team(tmp_path / "sub", below, name="sub")
    with pytest.raises(TeamError) as refused:
        load_team(write_team(tmp_path, body, TOOLS))
    assert said in str(refused.value)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        (
            "wide_supervisor",
            agents(*"sabcdefj") + "flow: [{supervisor: s, workers: [a, b, c, d, e, f], validator: j}]",
        ),
        ("no_validator", agents(*"sab") + "flow: [{supervisor: s, workers: [a, b]}]"),
        ("no_validator", agents("a") + "flow: [{agent: a}, {tool: send}]"),
        ("small_flow", agents("a", "b") + "flow: [{agent: a}, {agent: b}]"),
        ("overlap", agents("{name: a, role: x}", "{name: b, role: X}") + "flow: [{handoff: [a, b]}]"),
        (
            "overlap",
            agents("{name: a, description: 回答账单问题}", "{name: b, description: 回答账单的问题}")
            + "flow: [{handoff: [a, b]}]",
        ),
        ("cycle", "subscribe: ['job.*']\nflow: [{publish: job.again}]"),
        ("unapproved_write", "flow: [{switch: [{when: input, then: [{approval: Go}]}]}, {tool: pay}]"),
        ("unapproved_write", "fallback: a\n" + agents("{name: a, tools: [pay]}") + "flow: [{approval: Go}]"),
        ("unused", "deadline: 1h\nholds: {approvers: [[a], [b]], timeout: 4h}\nflow: [{tool: echo}]"),
    ],
)
def test_advice_is_a_warning_that_can_be_silenced(tmp_path, name, body):
    [warning] = load_team(write_team(tmp_path, body, TOOLS)).warnings
    assert warning.remedy.endswith(f"`silence: [{name}]`")
    assert load_team(write_team(tmp_path, f"silence: [{name}]\n{body}", TOOLS)).warnings == []


def test_a_validator_guards_the_write_after_it(tmp_path):
    body = agents("a", "b") + "flow: [{agent: a, validator: b}, {tool: pay}]"
    assert load_team(write_team(tmp_path, body, TOOLS)).warnings == []

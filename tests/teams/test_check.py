"""A broken team is refused, with its line and a remedy, before anything runs."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rig import write_team

from retinue import TeamError, load_team
from retinue.schemas.values.value import as_text

TOOLS = '@tool("bank.pay")\ndef pay(account: str, amount: int) -> str: ...'
SCHEMA = "agents: [{name: a, output_schema: {risk: [low, high], score: float, 'note?': string}}]\n"


def problems(folder, body, tools=TOOLS):
    with pytest.raises(TeamError) as refused:
        load_team(write_team(folder, body, tools))
    return str(refused.value).replace(f"{folder}/", "")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("flow: [{agent: a}]\nbugdet: {}", "team.yaml:2: unknown key `bugdet`; did you mean `budget`?"),
        (
            "agents: [{name: writer}]\nflow:\n- agent: writter",
            ":3: unknown agent `writter`; did you mean `writer`?",
        ),
        ("flow:\n- tool: bank.pya", ":2: unknown tool `bank.pya`; did you mean `bank.pay`?"),
        ("flow:\n- paralel: []", ":2: unknown kind of step `paralel`; did you mean `parallel`?"),
        ("flow:\n- {tool: bank.pay, input: {account: x}}", ":2: `bank.pay` needs `amount`"),
        ("flow:\n- {tool: bank.pay, input: {account: 5, amount: 1}}", "takes text as `account`"),
        ("flow:\n- {tool: bank.pay, input: {account: x, amount: [1]}}", "and is given a list"),
        (
            "agents: [{name: a, tools: [echo], max_turns: 1}]\nflow: [{agent: a, requires: [echo]}]",
            "one turn",
        ),
        ("input_schema: {ok: bool}\nflow: [{tool: echo, when: input.ok == 'true'}]", "without quotes"),
        (
            "flow: [{tool: bank.pay}]\nfinally: [{tool: echo, when: \"'bank_pay' in outcome.acted\"}]",
            ":2: `outcome.acted` never has `bank_pay`; did you mean `bank.pay`?",
        ),
        (
            "flow: [{approval: Go}]\nfinally:\n- tool: echo\n"
            "  when: outcome.meta.rejection and outcome.meta.rejection.decision == 'rejected'",
            "is never `rejected`; did you mean `reject`?",
        ),
        ("flow:\n- {id: x, tool: echo}\n- {id: x, tool: echo}", ":3: `x` is the id of another step"),
        ("flow:\n- fail: no\n- tool: echo", ":3: this step can never run"),
        (
            "flow:\n- {agent: a, requires: [bank.pay]}",
            ":2: the step requires `bank.pay`, which `a` is not granted",
        ),
        ("flow: [{agent: a}]\nagents: [{name: a, timeout: soon}]", ":2: `soon` is not a duration"),
        ("flow: [{agent: a}]\nbudget: {tokens: 50}", ":2: this budget is too small for one call"),
        ("budget: {usd: 1}\nllm: scripted:m\nflow: [{agent: a}]", ":1: a budget in USD cannot hold"),
        ("llm: opnai:gpt-5\nflow: [{agent: a}]", ":1: unknown provider `opnai`; did you mean `openai`?"),
        (
            "agents: [{name: a, output_schema: {x: list[string]}}]",
            'put quotes around a list type, as in "list[string]"',
        ),
        ("agents: [{name: a, forbid: ['(']}]\nflow: [{agent: a}]", "team.yaml:1: "),
        ("flow:\n- tool: echo\n  input: {{ input }}", ":3: YAML reads this value as a mapping; put quotes"),
        ("flow:\n\t- tool: echo", ":2: this is not valid YAML"),
        ("flow: [{tool: echo}]\nflow: []", ":2: `flow` is given twice"),
        (SCHEMA + "flow:\n- agent: a\n- {tool: echo, when: a.scor > 1}", "did you mean `score`?"),
        (SCHEMA + "flow:\n- agent: a\n- {tool: echo, when: a.risk == 'hihg'}", "did you mean `high`?"),
        (SCHEMA + "flow:\n- {agent: a, when: input}\n- {tool: echo, when: a.score > 1}", "may be skipped"),
        (SCHEMA + "flow:\n- parallel:\n  - agent: a\n  - {tool: echo, when: a.score}", "at the same time"),
        ("flow:\n- {tool: echo, when: input.upper()}", "cannot be called"),
        ("flow:\n- {id: ok, approval: Go}\n- {tool: echo, when: ok.bye}", "did you mean `by`?"),
        ("flow:\n- {approval: '{{ nothing }}'}", ":2: "),
        ("flow: [{agent: a}]\nbudget: {daily: {tokens: 50}}", ":2: this budget is too small for one call"),
        ("flow: [{agent: a}]\nbudget: {daily: {per: tenant}}", ":2: this budget has no limit"),
        ("flow: [{agent: a}]\ntriage: medic", ":2: unknown agent `medic`"),
        (
            "flow: [{approval: Go}]\nholds: {notify: ['dingtalk://key']}",
            ":2: this kind of URL can lose a notice",
        ),
        (
            "agents: [{name: a, tools: [{tool: bank.pay, approval: call.amont > 1}]}]\nflow: [{agent: a}]",
            "did you mean `amount`?",
        ),
        ("flow:\n- {tool: echo, when: item}", "use it inside a `for_each`"),
        (
            "input_schema: {json_schema: {$ref: 'http://127.0.0.1/x'}}\nflow: [{tool: echo}]",
            "`$ref` is not supported",
        ),
    ],
)
def test_a_mistake_is_reported_where_it_is(tmp_path, body, expected):
    assert expected in problems(tmp_path, body)


def test_a_guard_makes_a_skipped_step_safe_to_read(tmp_path):
    body = SCHEMA + "flow:\n- {agent: a, when: input}\n- {tool: echo, input: 1, when: a and a.score > 1}"
    assert load_team(write_team(tmp_path, body)).warnings == []


PAYS = "{tool: bank.pay, input: {account: x, amount: 1}}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"flow: [{PAYS}]", ["nobody approves the write `bank.pay`"]),
        (f"flow: [{{approval: Go}}, {PAYS}]", []),
        (f"flow: [{{parallel: [{{approval: Go}}, {PAYS}]}}]", ["nobody approves the write `bank.pay`"]),
        ("agents: [{name: a, tools: [{tool: bank.pay, approval: true}]}]\nflow: [{agent: a}]", []),
        (
            "agents: [{name: a, tools: [echo], max_turns: 1}]\nflow: [{agent: a}]",
            ["`a` cannot use `echo`, as its `max_turns` leaves no turn for a call"],
        ),
    ],
)
def test_unapproved_writes_and_unused_grants_are_warned_of(tmp_path, body, expected):
    assert [it.problem for it in load_team(write_team(tmp_path, body, TOOLS)).warnings] == expected


def test_a_broken_tool_file_is_reported_at_its_own_line(tmp_path):
    report = problems(tmp_path, "flow: [{tool: echo}]", "import no_such_module")
    line = (tmp_path / "tools.py").read_text().splitlines().index("import no_such_module") + 1
    assert report.startswith(f"tools.py:{line}: ModuleNotFoundError")


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ("# " + "x" * 300_000, "256 KiB"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)), "256 KiB"),
        ("output: " + "[" * 40 + "]" * 40, "32 levels"),
        ("output: &again [*again]", "32 levels"),
    ],
    ids=["size", "aliases", "nesting", "cycle"],
)
def test_a_file_past_a_limit_is_refused_by_name(tmp_path, body, limit):
    assert limit in problems(tmp_path, body)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_team(tmp_path, encoding):
    clean = load_team(write_team(tmp_path, "description: |\n  客服\n  café\nflow: [{tool: echo}]"))
    file = tmp_path / "team.yaml"
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert load_team(tmp_path).definition.version == clean.definition.version


def test_a_key_in_the_environment_never_selects_a_paid_model(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    team = load_team(write_team(tmp_path, "llm: {}\nflow: [{agent: a}]"))
    assert (team.definition.models["a"][0].provider_name, team.defaulted) == ("local", ["a"])
    assert load_team(tmp_path, model="openai:gpt-6.1-terra").definition.models["a"][0].prices[0].output > 0


WORDS = st.sampled_from(
    [
        "agent",
        "tool",
        "parallel",
        "switch",
        "for_each",
        "do",
        "repeat",
        "until",
        "max",
        "fail",
        "when",
        "then",
        "else",
        "id",
        "input",
        "a",
        "echo",
        "tolerate",
    ]
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | WORDS | st.text("{}%a.| (", max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["flow", "agents", "input_schema", "output", "llm", "budget", "finally"]), ANY_JSON)
def test_any_file_is_either_a_team_or_a_list_of_problems(tmp_path, key, value):
    body = f"{key}: {as_text([value])[1:-1]}" + ("" if key == "flow" else "\nflow: [{tool: echo}]")
    try:
        assert load_team(write_team(tmp_path, body)).name == "t"
    except TeamError as error:
        assert all(problem.line >= 1 and problem.remedy for problem in error.problems)

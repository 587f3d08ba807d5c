"""The published JSON Schema agrees with the loader."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from pydantic import ValidationError
from ruamel.yaml import YAML

from retinue.schemas.team_file.team import Team
from retinue.teams.json_schema import team_schema

ROOT = Path(__file__).parents[2]
PUBLISHED = (ROOT / "docs/team.schema.json").read_text()
EDITOR = Draft7Validator(json.loads(PUBLISHED))


def team_with(text):
    return {"team": "t", "agents": [{"name": "a"}], "flow": [{"agent": "a"}]} | YAML(typ="safe").load(text)


def test_it_is_current_and_valid():
    assert team_schema() == PUBLISHED, "run `make schema`"
    Draft7Validator.check_schema(EDITOR.schema)
    assert EDITOR.schema["properties"]["finally"]["description"].startswith("Steps that run however the task")
    assert "skipped" in EDITOR.schema["$defs"]["ToolStep"]["properties"]["when"]["description"]


def test_every_team_in_the_examples_and_the_docs_passes():
    texts = [
        file.read_text()
        for top in ("retinue/examples", "benchmarks")
        for file in (ROOT / top).rglob("*.yaml")
    ]
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        texts += re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    teams = [YAML(typ="safe").load(text) for text in texts if re.search(r"(?m)^team:", text)]
    assert len(teams) > 15
    assert [error.message for team in teams for error in EDITOR.iter_errors(team)] == []


@pytest.mark.parametrize(
    "text",
    [
        "{llm: 'openai:x', deadline: 2H, sensitive: input.card, silence: unused, subscribe: a.*}",
        "{llm: {fallback: ['openai:x', {model: y}]}, deadline: 1.5, cancel_on: [a, {topic: b, when: true}]}",
        "holds: {approvers: ada, notify: '${URL}'}",
        "holds: {approvers: [ada, [bo, cy]], notify: [{url: '${URL}'}, '${OTHER}']}",
        "memory: {import: help/, archive_after: forever, private_ttl: 7d}",
        "mcp: {m: {command: [serve, --port, 80]}}",
        "agents: [{name: a, tools: [t, {tool: u, bind: {n: 1, o: input.o}, approval: true}]}]",
        "agents: [{name: a, accepts_from: user, states: {s: {actions: {go: {triggers: go, to: s}}}}}]",
        "flow: {agent: a, review: {agent: b, risk: output.risk, rates: {low: 5%, medium: 0.5}}}",
        "flow: {parallel: [{tool: t}, [{fail: 'no'}, {publish: a.b, context: c}]]}",
        "flow: {switch: [{when: x, then: {for_each: [1], do: {team: b/}}}, {else: {handoff: [a, b]}}]}",
        "flow: {supervisor: a, workers: [b, c/, {team: d}]}",
    ],
)
def test_both_take_each_short_way_to_write_a_value(text):
    assert Team.model_validate(team_with(text))
    EDITOR.validate(team_with(text))


@pytest.mark.parametrize(
    "text",
    [
        "buget: {usd: 1}",
        "budget: {tokens: 0}",
        "deadline: soon",
        "on_failure: ignore",
        "silence: everything",
        "mcp: {m: {command: serve --port 80}}",
        "agents: [{description: nameless}]",
        "agents: [{name: a, tools: [{tool: t, aproval: true}]}]",
        "flow: []",
        "flow: [{agent: a, tool: t}]",
        "flow: [{repeat: {agent: a}, until: a}]",
        "flow: [{parallel: [[{agnet: a}]]}]",
    ],
)
def test_both_refuse_a_wrong_shape(text):
    with pytest.raises(ValidationError):
        Team.model_validate(team_with(text))
    assert not EDITOR.is_valid(team_with(text))

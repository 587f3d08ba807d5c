from rig import write_team

from retinue import load_team
from retinue.teams.graph import mermaid


def test_a_chart_follows_the_flow_and_its_labels_stay_text(tmp_path):
    body = """
        flow:
          - switch: [{when: 'input == "<b>"', then: [{fail: stop}]}]
          - agent: a
    """
    assert mermaid(load_team(write_team(tmp_path, body)).definition).split("\n    ") == [
        "flowchart TD",
        'n0(["input"])',
        'n1{{"switch"}}',
        "n0 --> n1",
        'n3["fail: stop"]',
        'n1 -->|"when input #61;#61; #34;#60;b#62;#34;"| n3',
        'n5("agent a")',
        'n1 -->|"else"| n5',
        'n7(["result"])',
        "n5 --> n7",
    ]

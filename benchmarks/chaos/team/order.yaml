team: chaos-order
tool_files: [tools.py]
agents: []
flow:
  - {tool: reserve, undo: release}
  - {team: charge.yaml, input: "{{ input }}"}
  - {wait_for: shipped, key: input, schema: {ok: bool}}
  - {fail: It was lost on the way., when: not shipped.ok}

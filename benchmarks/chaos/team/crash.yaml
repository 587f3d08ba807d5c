team: chaos-crash
tool_files: [tools.py]
on_failure: fail
agents: []
flow:
  - {tool: explode, input: "{{ input }}"}

team: chaos-crash
tool_files: [tools.py]
on_failure: fail
flow:
  - {tool: explode, input: "{{ input }}"}

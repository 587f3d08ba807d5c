team: chaos-charge
tool_files: [tools.py]
agents: []
flow:
  - {sleep: 1s}
  - {tool: charge, undo: void}

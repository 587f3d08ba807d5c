team: cautious
description: The top hit, with no model. A person gets the question if another intent comes close.
tool_files: [tools.py]
memory: {base: banking}
input_schema: string
agents: []
flow:
  - {id: hits, tool: knowledge.search, input: {query: "{{ input }}", limit: 10}}
  - {id: shortlist, tool: intents.shortlist}
  - {approval: Which intent is it?, when: shortlist.scores | length > 1 or shortlist.best < 0.5}
output: {category: "{{ shortlist.scores | list | first }}"}

team: cautious
description: The top hit, with no model. A person gets the question if another intent comes close.
tool_files: [tools.py]
memory: {base: banking}
input_schema: string
agents: []
flow:
  - {id: hits, tool: knowledge.search, input: {query: "{{ input }}", limit: 10}}
  - {id: shortlist, tool: intents.shortlist}
  - {approval: Which intent is it?, when: shortlist.best < 0.5 or shortlist.lead < 0.04}
output: {category: "{{ shortlist.scores | list | first }}"}

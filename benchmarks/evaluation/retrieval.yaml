team: retrieval
description: The top hit, with no model.
memory: {base: banking}
input_schema: string
agents: []
flow:
  - {id: hits, tool: knowledge.search, input: {query: "{{ input }}", limit: 1}}
output: {category: "{{ hits[0].data.category }}"}

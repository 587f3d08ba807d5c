team: support
description: The design of the `support` example. Retrieve, pick from a shortlist, and check the pick.
tool_files: [tools.py]
memory: {base: banking}
input_schema: string
agents:
  - name: picker
    description: Picks the intent of a bank customer's question.
    llm: {temperature: 0, max_tokens: 64}
    output_schema: {category: {one_of: "shortlist.scores | list"}}
    checks:
      - shortlist.scores[output.category] == shortlist.best
      - shortlist.best >= 0.5 and shortlist.lead >= 0.04
    retries: 0
flow:
  - {id: hits, tool: knowledge.search, input: {query: "{{ input }}", limit: 10}}
  - {id: shortlist, tool: intents.shortlist}
  - {agent: picker, input: "{{ shortlist.excerpts }}\n\nQuestion: {{ input }}"}

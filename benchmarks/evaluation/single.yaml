team: single
description: One agent picks among all the intents, with no retrieval.
tool_files: [tools.py]
input_schema: string
agents:
  - name: generalist
    description: Picks the intent of a bank customer's question.
    llm: {temperature: 0, max_tokens: 64}
    output_schema: {category: {one_of: intents}}
    retries: 0
flow:
  - {id: intents, tool: intents.all}
  - {agent: generalist, input: "{{ input }}"}

team: chaos
providers: {faulty: {base_url: "${CHAOS_MODEL_URL}"}}
llm: {provider: faulty, model: m, max_tokens: 200, price: {input: 1, output: 2}}
tool_files: [tools.py]
input_schema: {task: string, parts: "list[int]", books: bool, gated: bool}
# Small enough that many tasks run out, and wait for a top-up.
budget: {tokens: 1900, monthly: {tokens: 100000000}}
agents:
  - name: reader
    output_schema: {ok: bool}
    timeout: 4s
    breaker: {errors: 8, pause: 1s}
flow:
  - parallel:
      - {for_each: input.parts, do: [{agent: reader, input: "{{ input.task }}"}]}
      - {team: books.yaml, when: input.books, input: "{{ input.task }}"}
  - {tool: greet_1, input: {}}
  - {approval: "Pay {{ input.task }}?", when: input.gated}
  - {tool: pay, input: "{{ input.task }}"}

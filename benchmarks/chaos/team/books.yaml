team: chaos-books
providers: {faulty: {base_url: "${CHAOS_MODEL_URL}"}}
llm: {provider: faulty, model: m, max_tokens: 200, price: {input: 1, output: 2}}
tool_files: [tools.py]
silence: [unapproved_write]
agents:
  - name: clerk
    tools: [{tool: book, bind: {task: input}}]
    output_schema: {ok: bool}
    timeout: 4s
    breaker: {errors: 8, pause: 1s}
flow:
  - {agent: clerk, requires: [book]}

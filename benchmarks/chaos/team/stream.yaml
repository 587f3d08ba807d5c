team: chaos-stream
providers: {faulty: {base_url: "${CHAOS_MODEL_URL}"}}
llm: {provider: faulty, model: m, max_tokens: 200, price: {input: 1, output: 2}}
tool_files: [tools.py]
silence: [unapproved_write, no_validator]
agents:
  - name: narrator
    timeout: 20s
    stream_timeout: 3s
    retries: 6
    breaker: {errors: 8, pause: 1s}
flow:
  - {tool: stamp, input: "{{ input }}"}
  - {agent: narrator, input: "{{ input }}"}

team: chaos-read
providers: {faulty: {base_url: "${CHAOS_MODEL_URL}", concurrency: 6}}
# The server's window is small, and the team does not say so.
llm: {provider: faulty, model: m, max_tokens: 200, price: {input: 1, output: 2}}
tool_files: [tools.py]
silence: [no_validator]
agents:
  - name: scholar
    tools: [fetch, locate]
    timeout: 4s
    breaker: {errors: 8, pause: 1s}
flow:
  - agent: scholar

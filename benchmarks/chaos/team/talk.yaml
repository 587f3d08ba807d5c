team: chaos-talk
providers: {faulty: {base_url: "${CHAOS_MODEL_URL}"}}
llm: {provider: faulty, model: m, max_tokens: 200, price: {input: 1, output: 2}}
tool_files: [tools.py]
silence: [unapproved_write, no_validator]
agents:
  - name: keeper
    instructions: Edition 1.
    timeout: 4s
    breaker: {errors: 8, pause: 1s}
    states:
      red: {actions: {turn: {to: green}}}
      green: {actions: {turn: {to: amber}}}
      amber: {actions: {turn: {to: red}}}
flow:
  - {agent: keeper, action: turn}
  - {tool: stamp, input: "{{ input }}"}
output: "{{ keeper.text }}"

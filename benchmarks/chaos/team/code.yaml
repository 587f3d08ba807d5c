team: chaos-code
providers: {faulty: {base_url: "${CHAOS_MODEL_URL}"}}
llm: {provider: faulty, model: m, max_tokens: 200, price: {input: 1, output: 2}}
tool_files: [tools.py]
budget: {tokens: 1900}
flow:
  - run: agent.py:foreign
    timeout: 4s
    tools: [locate, {tool: pay, bind: {task: input}, approval: true}]

team: orders
description: Undoes its writes, waits for a signal and a timer, and has a code step.
providers: {scripted: {base_url: "${MODEL_URL}"}}
llm: {provider: scripted, model: m, max_tokens: 100, price: {input: 1, output: 2}}
tool_files: [tools.py]
input_schema: {order: string}
on_failure: fail
agents: [{name: clerk}]
flow:
  - {tool: charge, undo: void}
  - {sleep: 10ms}
  - {wait_for: shipped, key: input.order, schema: {tracking: string}, timeout: 3d}
  - {when: "shipped.tracking == 'lost'", fail: The parcel is lost.}
  - {run: "steps.py:confirm", agents: [clerk], tools: [label], input: "{{ shipped.tracking }}"}

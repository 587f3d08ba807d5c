team: desk
description: Uses as much of the team file as one task can.
providers: {scripted: {base_url: "${MODEL_URL}", concurrency: 4}}
llm: {provider: scripted, model: m, max_tokens: 100, price: {input: 1, output: 2}}
tool_files: [tools.py]
memory: {import: help/, private_ttl: forever}
input_schema: {question: string, card: string, amount: float}
sensitive: input.card
budget: {usd: 1, daily: {usd: 10, per: tenant}}
holds: {approvers: [[ann], [bo]], notify: {url: "${HOOK_URL}"}, timeout: 1d}
exclusive: input.question
silence: [overlap, small_flow, no_validator, unapproved_write]

agents:
  - name: finder
    tools: [knowledge.search, private.write, case.write]
    output_schema: {answer: string}
  - name: judge
  - name: cashier
    tools: [{tool: pay, bind: {amount: input.amount, card: input.card}, approval: call.amount > 100}]

flow:
  - {tool: rates, input: {}}
  - {agent: finder, input: "{{ input }}", validator: judge}
  - parallel:
      - {id: statement, tool: statement, when: "input.question in ['approved', 'expired']"}
      - {id: filed, team: ../filer/, input: "{{ finder.answer }}"}
  - {when: input.amount < 0, fail: The amount is negative.}
  - {agent: cashier, input: Pay., requires: [pay]}
  - {publish: ticket.closed, input: "{{ finder.answer }}"}
output: "{{ finder.answer }}"
finally: [{tool: tell}]

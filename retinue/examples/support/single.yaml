# The same job for one agent: the baseline that a team has to beat.
#
#   retinue run examples/support/single.yaml "How do I reset my password?"

team: support-single
description: Answers a support ticket from the help centre.
memory: {import: [help/]}
input_schema: string
budget: {tokens: 100000}
on_failure: fail

agents:
  - name: generalist
    role: support_agent
    description: Answers a customer's ticket.
    instructions: Search the help centre for each question, and say only what it says. Name what needs a person.
    llm: {temperature: 0, max_tokens: 1024}
    tools: [knowledge.search]

flow:
  - {agent: generalist, requires: [knowledge.search]}

# The same job under a supervisor, which splits the ticket itself. It needs a capable model.
#
#   retinue run examples/support/supervised.yaml "How do I reset my password? Can I get a refund?" --model openai:gpt-6.1-terra

team: support-supervised
description: Answers a support ticket, with a specialist for each question.
memory: {import: [help/]}
input_schema: string
budget: {tokens: 100000}
on_failure: fail

agents:
  - name: lead
    role: support_lead
    description: Gives each question of a ticket to a specialist, and writes one reply to the customer.
  - &specialist
    name: billing
    role: billing_specialist
    description: Answers one question about plans, payments, invoices or refunds.
    instructions: Search the help centre, and say only what it says. If it does not cover the question, say so.
    tools: [knowledge.search]
  - {<<: *specialist, name: product, role: product_specialist, description: "Answers one question on accounts, data or the API."}
  - name: checker
    role: validator
    description: Passes an answer that deals with its question, or admits that it cannot.

flow:
  - {supervisor: lead, workers: [billing, product], validator: checker, max_replans: 0}

# Answers a ticket from a help centre, one question at a time.
#
#   retinue run examples/support "How do I reset my password? Can I pay by bank transfer?"

team: support
description: Answers a support ticket from the help centre, and says what needs a person.
tool_files: [tools.py]
memory: {import: [help/]}
input_schema: string
budget: {tokens: 100000}
on_failure: fail

agents:
  - name: picker
    role: support_agent
    description: Picks the help article that answers a customer's question.
    llm: {temperature: 0, max_tokens: 512}
    output_schema:
      # Computed for each question, so the model cannot invent an article.
      article: {one_of: "item.scores | list"}
    checks:
      # A weak match is refused, however sure the model is.
      - item.scores[output.article] >= 0.33
    retries: 1

flow:
  - {id: sentences, tool: ticket.split}
  - id: hits
    for_each: sentences
    do: {tool: knowledge.search, input: {query: "{{ item }}", limit: 3}}
  - {id: questions, tool: help.shortlist, input: {sentences: "{{ sentences }}", hits: "{{ hits }}"}}
  - id: picks
    for_each: questions
    tolerate: 20  # a question with no good article goes to a person
    do: {agent: picker, input: "{{ item.excerpts }}\n\nQuestion: {{ item.text }}"}
  # The reply quotes the articles, so even the smallest model cannot make a policy up.
  - tool: reply.compose
    input: {questions: "{{ questions }}", picks: "{{ picks }}"}

# Answers a ticket from a help centre, one question at a time.
#
#   retinue run examples/support "How do I reset my password? Can I pay by bank transfer?"

team: support
description: Answers a support ticket from the help centre, and says what needs a person.
tool_files: [tools.py]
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
      article: {one_of: "search.scores | list"}
    checks:
      # A weak match is refused, however sure the model is.
      - search.scores[output.article] >= 0.42
    retries: 1

flow:
  - {id: questions, tool: ticket.split}
  - id: picks
    for_each: questions
    tolerate: 20  # a question with no good article goes to a person
    do:
      - {id: search, tool: help.search}
      - agent: picker
        input: "{{ search.excerpts }}\n\nQuestion: {{ item }}"
  # The reply quotes the articles, so even the smallest model cannot make a policy up.
  - tool: reply.compose
    input: {questions: "{{ questions }}", picks: "{{ picks }}"}

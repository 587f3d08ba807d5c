# A lead splits a requirement among a coder, a documenter and a tester. It needs a capable model.
#
#   retinue run examples/delivery "Write slugify(title), which makes a URL slug." --model openai:gpt-6.1-terra

team: delivery
description: Turns a requirement into Python code, its documentation and its tests.
tool_files: [tools.py]
input_schema: string
budget: {tokens: 200000}

agents:
  - name: lead
    role: tech_lead
    description: Gets a requirement coded, documented and tested, and sums up what was delivered.
    instructions: Plan one subtask for each worker. The documenter and the tester come after the coder.
  - &worker
    name: coder
    role: developer
    description: Writes one Python module.
    # The lead may word a subtask loosely, so each worker reads the requirement itself, and cites it.
    instructions: "The requirement, snapshot {{ snapshot.id }}:\n\n{{ snapshot.text }}"
    output_schema:
      snapshot: {one_of: "[snapshot.id]"}
      file: {json_schema: {type: string, pattern: '^\w+\.(py|md)$'}}
      content: string
  - {<<: *worker, name: documenter, role: technical_writer, description: Writes a short page of Markdown for users.}
  - {<<: *worker, name: tester, role: test_engineer, description: Writes pytest tests of what is required.}
  - name: checker
    role: validator
    description: Passes a file only if it does its subtask and keeps to the requirement.
    instructions: "The requirement:\n\n{{ snapshot.text }}"

flow:
  - {id: snapshot, tool: requirement.snapshot}
  - supervisor: lead
    workers: [coder, documenter, tester]
    input: "{{ snapshot.text }}"
    validator: checker
    max_subtasks: 6
  - {id: bundle, tool: delivery.bundle, input: {subtasks: "{{ lead_subtasks }}"}}
  - fail: "The delivery is not whole: {{ bundle.gaps | join('; ') }}"
    when: bundle.gaps
output: {snapshot: "{{ snapshot.id }}", summary: "{{ lead }}", files: "{{ bundle.files }}"}

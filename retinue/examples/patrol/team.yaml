# Looks this host over, and repairs a demo service. It changes nothing outside its own .demo folder.
#
#   python examples/patrol/demo.py break
#   retinue run examples/patrol
#   python examples/patrol/demo.py stop

team: patrol
description: Finds what is wrong with this host, and repairs it by the runbook.
tool_files: [tools.py]
llm: {temperature: 0, max_tokens: 512}
budget: {tokens: 60000}
memory:
  import: [runbooks/]
  curator: librarian
  file_cases: outcome.status == 'success' and findings
# From Alertmanager, through `retinue serve`. An alert that ends withdraws its approval.
subscribe: alert.firing
cancel_on: {topic: alert.resolved, when: message.firing == input.firing}
exclusive: "'this host'"
deadline: 8h
holds: {timeout: 4h}  # add approvers: [[on-call], [ops-lead]] and notify: ["${OPS_CHAT_URL}"]

# Each answer is a choice from a list, so even the smallest model cannot make a fact up.
agents:
  - name: dispatcher
    role: incident_dispatcher
    description: Picks the finding to deal with first. An outage comes before a warning.
    output_schema:
      probe: {one_of: "args | list"}
  - name: inspector
    role: inspector
    description: Picks the line of evidence that best explains a finding. Changes nothing.
    tools: [host.logs]
    output_schema:
      evidence: {one_of: args.evidence}
  - name: diagnostician
    role: root_cause_analyst
    description: Picks the runbook that fits the evidence, and says how sure it is. Changes nothing.
    output_schema:
      runbook: {one_of: "args.runbooks | list"}
      confidence: [0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 1.0]
  - name: operator
    role: operator
    description: Carries out the plan.
    # Both arguments are the plan's, so it can do nothing but what was approved.
    tools: [{tool: demo.repair, bind: {action: args.action, target: args.target}}]
    output_schema: {status: [done]}
  - name: reviewer
    role: change_reviewer
    description: Says whether the repair deals with the cause, or a person should follow up.
    output_schema: {verdict: [sound, follow_up]}
  - name: librarian
    role: librarian
    description: Files a closed incident, for later patrols to find.
    tools:
      # With a capable model, bind only the key, and it writes the summary itself.
      - tool: knowledge.write
        bind: {key: args.key, text: args.result, version: 0, entities: [], relations: [], ttl: "''"}
    output_schema: {status: [filed]}

flow:
  - id: readings
    parallel:
      - {id: cpu, tool: host.cpu}
      - {id: memory, tool: host.memory}
      - {id: disk, tool: host.disk}
      - {id: logs, tool: host.logs}
  - {id: findings, tool: host.findings, input: {readings: "{{ readings }}"}}
  - id: incident
    switch:
      - when: findings
        then:
          - agent: dispatcher
          - {agent: inspector, input: "{{ findings[dispatcher.probe] }}"}
          - parallel:
              - id: hits
                tool: knowledge.search
                input: {query: "{{ findings[dispatcher.probe].summary }}", prefix: runbooks/, limit: 3}
              - id: earlier
                tool: knowledge.search
                input: {query: "{{ findings[dispatcher.probe].summary }}", prefix: cases/, limit: 1}
          - id: runbooks
            tool: runbooks.match
            input: {finding: "{{ findings[dispatcher.probe].summary }}", hits: "{{ hits }}"}
          - id: diagnosis
            agent: diagnostician
            input:
              evidence: "{{ inspector.evidence }}"
              runbooks: "{{ runbooks }}"
              earlier: "{{ earlier | map(attribute='text') }}"
          # The action and its risk come from the runbook, so a model cannot talk a risk down.
          - {id: plan, tool: runbooks.plan, input: {title: "{{ diagnosis.runbook }}", hits: "{{ hits }}"}}
          - fail: "This needs a person: {{ findings[dispatcher.probe].summary }}. {{ plan.advice }}"
            when: plan.action == 'none'
          - approval: "{{ plan.action | capitalize }} `{{ plan.target }}`?"
            when: not (diagnosis.confidence > 0.8 and plan.risk == 'low')
            input: {finding: "{{ findings[dispatcher.probe].summary }}", evidence: "{{ inspector.evidence }}"}
          - {agent: operator, input: "{{ plan }}", requires: [demo.repair]}
          - parallel:
              - {id: recheck, tool: host.recheck, input: "{{ dispatcher.probe }}"}
              - {agent: reviewer, input: {evidence: "{{ inspector.evidence }}", plan: "{{ plan }}"}}
          - fail: "The repair did not help: {{ recheck.summary }}"
            when: recheck.anomaly
          # No agent is granted this tool, so only a good recheck closes an incident.
          - tool: incident.close
            input:
              report: >-
                Found that {{ findings[dispatcher.probe].summary }}.
                Repaired by the runbook "{{ diagnosis.runbook }}". Now {{ recheck.summary }}.
                Review: {{ reviewer.verdict }}.
                {%- if findings | length > 1 %} Run again for the other findings.{% endif %}
output: >-
  {% if findings %}{{ incident }}{% else -%}
  All is well: {{ cpu.summary }}; {{ memory.summary }}; {{ disk.summary }}; {{ logs.summary }}.
  {%- endif %}

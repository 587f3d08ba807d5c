team: archive
providers: {scripted: {base_url: "${MODEL_URL}"}}
llm: scripted:unpriced
subscribe: ticket.*
agents:
  - name: keeper
    cache: {ttl: 1h}
    states:
      open: {actions: {keep: {triggers: [settings, keep], to: [open]}}}
flow: [{agent: keeper}]

team: filer
providers: {scripted: {base_url: "${MODEL_URL}"}}
llm: {provider: scripted, model: m, price: {input: 1, output: 2}}
agents: [{name: clerk}]
flow: [{agent: clerk}]

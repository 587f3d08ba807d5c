PYTHON ?= python3
BIN := .venv/bin
# It holds the engine of the oldest ClickHouse that docs/deployment.md allows.
OLDEST_CHDB := 26.3.0
MCP_SERVERS := @modelcontextprotocol/server-filesystem@2026.8.31 @modelcontextprotocol/server-everything@2026.8.31
TICKET ?= I forgot my password and cannot log in. I was also charged twice, can I get that back? And do you have an office in Lisbon?
# Through the environment and unexpanded, so that quotes and `$` in a ticket stay text.
override export DEMO_TICKET := $(value TICKET)
unexport TICKET

.PHONY: demo test test-fast test-oldest bytecode lint chaos simulate bench bench-console bench-memory bench-evaluation bench-recordings bench-replay bench-rounds bench-streaming bench-waiting install install-bench pins reference schema release

demo: install
	@set -e; id="demo-$$(date +%s)-$$$$"; \
	printf '%s\n' "$$DEMO_TICKET" | $(BIN)/retinue run examples/support - --id "$$id"; \
	query="SELECT agent, model, count() AS calls, sum(input_tokens + output_tokens) AS tokens, sum(cost_usd) AS usd FROM model_calls WHERE trace_id = '$$id' GROUP BY ALL"; \
	printf '\n%s\n\n' "$$query"; $(BIN)/retinue sql "$$query"; \
	printf '\nTo try the team in a browser, beside its live trace: $(BIN)/retinue serve examples/support\n'; \
	printf 'A local model has no price. The services keep running until: $(BIN)/retinue down\n'

# More workers than 2 cores, since many tests wait for much of their time.
test: bytecode .venv/mcp-servers/.installed
	$(BIN)/pytest -n 4 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-fast: bytecode
	$(BIN)/pytest -n 3 --dist worksteal -m "not services and not slow" $(ARGS)

# The tests that are about SQL, with the older engine ahead of the pinned one on the path.
test-oldest: bytecode
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target .venv/oldest chdb-core==$(OLDEST_CHDB)
	PYTHONPATH="$(CURDIR)/.venv/oldest" EXPECTED_CLICKHOUSE=$(basename $(OLDEST_CHDB)). \
	$(BIN)/pytest -n 3 --dist worksteal tests/analytics tests/memory $(ARGS)

# Where PYTHONDONTWRITEBYTECODE is set, as in many containers, each process would compile these again.
bytecode: install
	@$(BIN)/python -m compileall -q -x /examples/ retinue benchmarks

lint: install
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: install
	$(BIN)/python -m benchmarks.chaos $(ARGS)

simulate: install
	$(BIN)/python -m benchmarks.simulate $(ARGS)

bench: install-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-rounds: install
	$(BIN)/python -m benchmarks.rounds $(ARGS)

bench-waiting: install
	$(BIN)/python -m benchmarks.waiting $(ARGS)

bench-streaming: install
	$(BIN)/python -m benchmarks.streaming $(ARGS)

bench-console: install
	$(BIN)/python -m benchmarks.console $(ARGS)

bench-memory: install
	$(BIN)/python -m benchmarks.memory $(ARGS)

bench-evaluation: install
	$(BIN)/python -m benchmarks.evaluation $(ARGS)

bench-recordings: install
	$(BIN)/python -m benchmarks.recordings $(ARGS)

bench-replay: install-bench
	$(BIN)/python -m benchmarks.replay $(ARGS)

install: .venv/.installed

# Without npm, the tests that use these servers skip.
.venv/mcp-servers/.installed: .venv/.installed
	@if command -v npm >/dev/null; then \
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(@D) $(MCP_SERVERS) && touch $@; fi

install-bench: install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[dev,bench]'

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Retinue needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	@touch $@

reference: install
	$(BIN)/python -P tests/manual/reference.py > docs/python-reference.md

schema: install
	$(BIN)/retinue schema > docs/team.schema.json

release: install
	$(BIN)/pytest -q tests/released/record.py

pins:
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --extra dev --extra bench --no-header --no-annotate pyproject.toml --output-file constraints.txt

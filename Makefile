PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench stress fuzz docs

demo: .venv/installed
	$(BIN)/owl demo

# One worker more than there are cores, because many tests wait for a process.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n $$(( $$(getconf _NPROCESSORS_ONLN) + 1 )) --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On the installed package, as users have it. BENCH=--quick takes a tenth of the sizes.
bench: .venv/installed-dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .tools/bench
	$(BIN)/uv pip install --quiet --python .tools/bench --compile-bytecode --reinstall-package owl-ledger '.[postgres,proxy]' --group dev --group bench
	.tools/bench/bin/python -m bench $(BENCH)

stress: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m tests.stress 1000

fuzz: .venv/installed-dev
	$(BIN)/uv pip install --quiet --python .venv --group fuzz
	for target in notes receipts headers invoices; do $(BIN)/python -m tests.fuzz $$target 600 || exit 1; done

docs: .venv/installed-dev
	$(BIN)/python -m tests.docs.reference

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --editable '.[proxy]'
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --editable '.[postgres,proxy]' --group dev
	touch $@

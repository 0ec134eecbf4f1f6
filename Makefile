PYTHON ?= python3
BIN := .venv/bin
# With this set, llama.cpp builds with no vector instructions.
unexport SOURCE_DATE_EPOCH

.PHONY: run test bench soak fuzz vendor

run: .venv/installed
	$(BIN)/python run.py $(ARGS)

test: .venv/installed-test tests/clients/node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/pytest $(ARGS)

bench: .venv/installed-test
	$(BIN)/python -m tests.bench $(ARGS)

soak: .venv/installed-test
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: .venv/installed-test
	$(BIN)/pip install --quiet --editable ".[fuzz]"
	$(BIN)/python -m tests.fuzz $(ARGS)

vendor:
	$(PYTHON) tests/web/vendor.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/python
	@echo "Installing. The first build of llama-cpp-python takes about 4 minutes on two cores."
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/pip install --editable ".[test]"
	touch $@

tests/clients/node_modules: tests/clients/package.json
	npm install --prefix tests/clients --no-package-lock --no-audit --no-fund
	touch $@

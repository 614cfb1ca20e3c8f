PYTHON ?= python3
BIN := .venv/bin
# Paddle and MindSpore cannot share a process, so each suite gets its own.
SUITES := across with_mindspore with_torch with_paddle cuda core formats

.PHONY: demo test lint benchmark test-oldest test-conformance $(SUITES:%=test-%)

demo: .venv/installed-demo
	$(BIN)/python examples/relay.py --picture docs/relay.png

test: .venv/installed-dev
	@$(MAKE) --no-print-directory --keep-going --jobs=2 test-conformance $(SUITES:%=test-%)

$(SUITES:%=test-%): test-%: .venv/installed-dev
	@$(BIN)/python -m pytest -q tests/$* > .venv/$*.log 2>&1; status=$$?; \
		echo "== tests/$*"; cat .venv/$*.log; exit $$status

test-conformance: .venv/installed-dev
	@$(BIN)/python -m pytest -q conformance --require-all > .venv/conformance.log 2>&1; status=$$?; \
		echo "== conformance"; cat .venv/conformance.log; exit $$status
	@$(BIN)/python -m conformance.pages --check

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/run.py

# The core under NumPy 1.26, with no framework installed. Set PYTHON to the oldest you have.
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet "numpy==1.26.4" ".[onnx]" hypothesis pytest
	.venv-oldest/bin/pytest -q tests/core

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# ONNX Runtime reports to its maker unless told not to.
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: demo test pytest test-slow test-all lint docs outputs test-lowest

demo: $(VENV)/.examples
	$(BIN)/python examples/demo.py

test: lint pytest

pytest: $(VENV)/.test
	$(BIN)/python $(PYTEST) -m "not slow"

test-slow: $(VENV)/.test
	$(BIN)/python $(PYTEST) -m slow

test-all: lint
	$(BIN)/python $(PYTEST)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/python -m mkdocs build -f .ci/mkdocs.yml

# Stores what the manual's examples and the notebook print now.
outputs: $(VENV)/.test
	NATPN_WRITE_OUTPUTS=1 $(BIN)/python -m pytest -q tests/test_docs.py -k "run"

# All the tests, on the lowest versions that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv $(VENV)/lowest
	$(PYTHON) .ci/lowest.py > $(VENV)/lowest/constraints.txt
	$(VENV)/lowest/bin/python -m pip install -q -c $(VENV)/lowest/constraints.txt -e ".[test]"
	$(VENV)/lowest/bin/python $(PYTEST)

$(VENV)/.docs $(VENV)/.examples $(VENV)/.test: $(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@

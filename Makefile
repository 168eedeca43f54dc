# Each target sets up its own environment in .venv. Only Python 3.11 or later, make and a C compiler
# (for pycortex, which the tests use) are needed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO ?= demo-output

.PHONY: demo test test-gpu lint benchmark

demo: $(VENV)/.core
	$(BIN)/calcarine demo --out $(DEMO) --overwrite

test: lint
	$(BIN)/pytest

# Install CuPy first: .venv/bin/pip install '.[cuda12]', or '.[cuda13]'
test-gpu: $(VENV)/.test
	$(BIN)/python benchmarks/gpu.py --check
	$(BIN)/pytest -m gpu

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.bench
	$(BIN)/python benchmarks/run_all.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

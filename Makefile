PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests often wait, so four workers suit two cores. Each more costs seconds of CPU to start.
WORKERS ?= 4
# With no cached bytecode, each worker and each program that a test starts would compile the project again.
PYTEST = PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadgroup

.PHONY: demo test test-slow test-all lint protos soak bench bench-outbox

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable ".[demo,metrics,redis,sql,http,requests,outbox]" --group test --group lint $(INSTALL)
	touch $@

$(VENV)/bench-ready: $(VENV)/ready
	$(BIN)/python -m pip install --quiet --group bench
	touch $@

demo: $(VENV)/ready
	$(BIN)/demo-chain $(ARGS)

test: $(VENV)/ready
	$(PYTEST) -m "not slow" $(ARGS)

# A long proof runs several busy processes.
test-slow test-all: WORKERS = 2

test-slow: $(VENV)/ready
	$(PYTEST) -m slow $(ARGS)

test-all: $(VENV)/ready
	$(PYTEST) $(ARGS)

lint: $(VENV)/bench-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

protos:
	PYTHON=$(PYTHON) protos/generate

soak: $(VENV)/ready
	$(BIN)/python -m tests.soak $(ARGS)

bench: $(VENV)/bench-ready
	$(BIN)/python -m benchmarks $(ARGS)

bench-outbox: $(VENV)/ready
	$(BIN)/python -m benchmarks.outbox $(ARGS)

# Every target sets up its own environment in .venv first.
PYTHON ?= python3
# The version that the tests are run with. `make demo TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/installed
	$(BIN)/gingham run examples/mnist.py

# OpenMP's spinning threads would crowd out the other test processes.
test: .venv/installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/gingham bench

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

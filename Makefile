PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
RUNNABLE := .venv/.runnable
INSTALLED := .venv/.installed

.PHONY: install demo test test-slow test-integration test-floors lint schemas bench

install: $(INSTALLED)

$(RUNNABLE): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedaudit needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(PIP) -e .
	touch $@

$(INSTALLED): $(RUNNABLE)
	$(PIP) -e '.[dev]'
	touch $@

demo: $(RUNNABLE)
	$(BIN)/fedaudit demo

test: install
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

test-slow: install
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow

# Starts Ray, Flower, NVFlare and Chromium.
test-integration: install
	$(BIN)/pytest -q -m integration

test-floors: install
	.ci/check-floors

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schemas: install
	for name in spec report; do $(BIN)/fedaudit schema $$name > schemas/$$name.schema.json; done

bench: install
	@test -n "$(MNIST)" || { echo "Give the data: make bench MNIST=path/to/mnist.npz" >&2; exit 2; }
	$(BIN)/python -m benchmarks.speed "$(MNIST)"

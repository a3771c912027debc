VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
IS_CURRENT := -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))'
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

.PHONY: install demo quickstart test test-all lint accelerator

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt .python-version
	@$(PYTHON) $(IS_CURRENT) || { echo "refseg-jax needs Python $(VERSION): install it, or give its path in PYTHON"; exit 1; }
	@test ! -e .venv || $(BIN)/python $(IS_CURRENT) || { echo ".venv is not of Python $(VERSION): delete it"; exit 1; }
	@echo "Installing into .venv, which takes a few minutes"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: install
	$(BIN)/python examples/demo.py runs/demo

quickstart: install
	$(BIN)/python -m refseg_jax.main --config=quickstart --workdir=runs/quickstart

test: install
	$(PYTEST) -m "not slow and not large"

test-all: test
	$(PYTEST) -m "slow and not large"

# After `.venv/bin/pip install -e ".[cuda]"` or ".[tpu]". Needs no download, and writes runs/accelerator/results.md.
accelerator: install
	$(BIN)/python benchmarks/accelerator.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

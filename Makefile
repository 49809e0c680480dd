PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: setup demo quick test lint s3-server docs bench gpu-check peers

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev,hf]'
	touch $@

demo: setup
	$(BIN)/fedsim run

# The tests start over a hundred processes, and without bytecode each would compile fedsim anew.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --dist loadgroup

quick: setup
	$(PYTEST) --numprocesses auto --maxprocesses 8 -m 'not ray'

# Each test that starts Ray has several processes of its own.
test: setup
	$(PYTEST) --numprocesses 2

# An S3 server, without which the tests of object stores are skipped.
s3-server: setup
	test -x .venv/seaweedfs/bin/weed || micromamba create --quiet --yes --prefix .venv/seaweedfs --channel conda-forge seaweedfs

docs: setup
	$(BIN)/python scripts/make_reference.py
	$(BIN)/mkdocs build --strict

bench: setup
	$(BIN)/python benchmarks/start_up.py
	$(BIN)/python benchmarks/speed.py $(BENCH)

gpu-check: setup
	$(BIN)/python benchmarks/gpu_check.py $(CHECK)

# Flower and pfl-research, for `make bench`. They pin other versions of Ray and NumPy, so they live apart.
peers:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install torch 'flwr[simulation]' pfl

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy benchmarks cluster scripts
	$(BIN)/lint-imports

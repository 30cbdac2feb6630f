# PYTHON chooses the interpreter; the environment is rebuilt when it changes.
PYTHON ?= python3
VENV ?= .venv
PIP_FLAGS ?=
TESTS ?= tests

BIN := $(VENV)/bin
TAG := $(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
BASE := $(VENV)/.base-$(TAG)
# The conditions under which Flax tests its examples.
PYTEST := JAX_NUMPY_RANK_PROMOTION=raise $(BIN)/python -m pytest -q -W error
# Most tests spend their time compiling, so LLVM is told to hurry.
HURRY := XLA_FLAGS=--xla_backend_optimization_level=0

.PHONY: run compare test test-slow lint notebooks benchmark flax-example

run: $(VENV)/.run
	$(BIN)/python main.py --workdir=runs/quick --config=configs/quick.py $(ARGS)

compare: $(VENV)/.run
	$(BIN)/python main.py --workdir=runs/quick --config=configs/quick.py \
	  --mode=compare $(ARGS)

test: $(VENV)/.dev
	$(HURRY) $(PYTEST) -n 2 --dist loadfile -m 'not slow' $(TESTS) $(ARGS)

# The longer tests; then notebooks, installs, kills, hosts and resident memory.
test-slow: $(VENV)/.dev
	$(HURRY) $(PYTEST) -n 2 --dist loadfile -m slow --ignore tests/slow $(TESTS) $(ARGS)
	$(PYTEST) -n 2 --dist worksteal tests/slow $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs the notebooks and stores their outputs, and the README's pictures.
notebooks: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python tests/slow/notebook_test.py

# Writes the copy for Flax's examples. DEST reaches Python through the
# environment, so that any folder's name stays a name.
flax-example: export FOLDER = $(value DEST)
flax-example:
	@$(PYTHON) flax_example/write_copy.py "$$FOLDER"

benchmark: $(VENV)/.run
	$(BIN)/python -m pip install -q $(PIP_FLAGS) -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.conv
	$(BIN)/python -m benchmarks.transformer
	$(BIN)/python -m benchmarks.multisteps
	$(BIN)/python -m benchmarks.memory

$(BASE):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gradaccum needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/.base-*),--clear) $(VENV)
	@touch $@

$(VENV)/.run: $(BASE) requirements.txt
	$(BIN)/python -m pip install -q $(PIP_FLAGS) -r requirements.txt
	@touch $@

$(VENV)/.dev: $(VENV)/.run tests/requirements.txt
	$(BIN)/python -m pip install -q $(PIP_FLAGS) -r tests/requirements.txt
	@touch $@

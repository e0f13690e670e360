# Every target sets up .venv first. The pinned versions need Python 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
PARALLEL ?= --numprocesses 2 --dist loadfile

.PHONY: demo test test-quick test-oldest test-newest soak fuzz lint docs bench gpu

demo: $(READY)
	$(BIN)/python -c "from dali_adapt.kernels.library import wait_for_kernels; wait_for_kernels()"
	$(BIN)/python examples/scans.py
	$(BIN)/dali-adapt bench

test: $(READY)
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m pytest $(PARALLEL) $(ARGS)

test-quick: $(READY)
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m pytest $(PARALLEL) -m "not slow and not gpu" $(ARGS)

# Outside CI, since each needs its own Python and several GB of packages.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.13

test-oldest test-newest: test-%: .venv-%/ready
	.venv-$*/bin/python -m benchmarks.cluster
	.venv-$*/bin/python -m pytest --ignore tests/frameworks $(ARGS)

soak: $(READY)
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m tests.endurance.soak
	$(BIN)/python -m tests.endurance.endings

fuzz: $(READY)
	$(BIN)/python -m tests.endurance.fuzz $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ruff, which lays out the signatures of the API reference, is looked for on the PATH.
docs: $(READY)
	PATH="$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints-dev.txt -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks $(ARGS)

gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(READY): pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints-dev.txt --editable ".[dev]"
	touch $@

.venv-oldest/ready: pyproject.toml constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints-oldest.txt --editable ".[test]"
	touch $@

.venv-newest/ready: pyproject.toml constraints-dev.txt
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints-dev.txt --editable ".[test]"
	touch $@

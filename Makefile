PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
SEED ?= 1

.PHONY: demo test lint docs bench bench-all test-versions test-windows

demo: .venv/.runtime
	$(BIN)/safeloader demo

test: .venv/.dev
	$(BIN)/python -m pytest -q --randomly-seed=$(SEED)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/python docs/write_table_of_checks.py
	$(BIN)/python docs/draw_readme_picture.py
	$(BIN)/python docs/draw_hardest_picture.py $(FASHION_MNIST)

bench: .venv/.dev
	$(BIN)/python benchmarks/loader_speed.py $(ARGS)
	$(BIN)/python benchmarks/slow_cases.py
	$(BIN)/python benchmarks/training_loop.py
	$(BIN)/python benchmarks/peers.py

bench-all: bench .venv/.bench
	$(BIN)/python benchmarks/kinds_cost.py
	$(BIN)/python benchmarks/scan_speed.py
	$(BIN)/python benchmarks/bad_samples.py
	$(BIN)/python benchmarks/restarts.py
	$(BIN)/python benchmarks/resume.py
	$(BIN)/python benchmarks/overlap.py
	$(BIN)/python benchmarks/guard_cost.py
	$(BIN)/python benchmarks/guard_architectures.py
	$(BIN)/python benchmarks/loss_spikes.py
	$(BIN)/python benchmarks/hard_samples.py

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ .venv/.runtime

.venv/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[bench]"
	touch $@ .venv/.runtime

# Python and torch, as PYTHON_TORCH: the oldest of both, the newest torch, and the newest Python.
VERSIONS := 3.10_2.4 3.13_2.14 3.14_2.10

test-versions: $(VERSIONS:%=test-with-%)

test-with-%: .envs/%/bin/python
	PYTHONPATH=$(CURDIR) $< -m pytest -q --ignore=tests/trainers --ignore=tests/docs

.PRECIOUS: .envs/%/bin/python
.envs/%/bin/python:
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.envs/$* --channel conda-forge \
		python=$(word 1,$(subst _, ,$*)) pytorch-cpu=$(word 2,$(subst _, ,$*)) \
		numpy pillow psutil pytest pytest-timeout hypothesis

# The Windows builds of Python and torch, under Wine.
test-windows:
	PYTHON=$(PYTHON) CONDA=$(CONDA) .ci/windows $(ARGS)

ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif
CONDA ?= micromamba
SEED ?= 1

.PHONY: demo check test lint site docs bench bench-all test-versions test-windows

demo: .venv/.runtime
	$(BIN)/safeloader demo

check: test lint site

test: .venv/.dev
	$(BIN)/python -m pytest -q --randomly-seed=$(SEED)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

site: .venv/.dev
	$(BIN)/python -m mkdocs build --strict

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

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

.venv/.runtime: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.dev: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ .venv/.runtime

.venv/.bench: pyproject.toml | .venv/pyvenv.cfg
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

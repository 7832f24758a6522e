BIN := .venv/bin
# A machine with a GPU may have no network, so nothing is installed for it.
GPU_PYTHON := $(or $(PYTHON),$(wildcard $(BIN)/python),python3)
PYTHON ?= python3
REPORT ?= benchmarks/results/gpu

.PHONY: demo test lint gpu gpu-dry-run

demo: .venv
	$(BIN)/molbatch demo

test: .venv
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu:
	$(GPU_PYTHON) benchmarks/gpu.py --report $(REPORT)

gpu-dry-run:
	$(GPU_PYTHON) benchmarks/gpu.py --report $(REPORT) --dry-run

# The folder's date is set back first, so that an install that breaks off is tried again.
.venv: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "molbatch needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv; status=$$?; touch -c -t 200001010000 .venv; exit $$status
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch==2.13.0 --editable '.[dev]'; \
	    status=$$?; touch -t 200001010000 .venv; exit $$status
	touch .venv

PYTHON ?= python3
BIN := .venv/bin

# Both take a Python interpreter.
get_device = $(shell $(1) -c 'import torch; print("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")')
test_gpu = TEST_DEVICE=$(call get_device,$(1)) OMP_NUM_THREADS=1 $(1) -m pytest -q -n auto --maxprocesses 12 --dist worksteal \
	-m 'gpu or cuda' tests/test_gpu.py tests/graph_cases.py

.PHONY: demo test lint in-sync notebooks pytest bench-env gpu-check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: settings.ini | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/installed-%: settings.ini | $(BIN)/python
	$(BIN)/pip install --quiet -e '.[$*]'
	touch $@

demo: .venv/installed
	$(BIN)/fastdiffusion train --labels --seconds 40 --out runs/demo --overwrite

test: lint in-sync notebooks pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/mypy

# Exports the notebooks in a scratch copy and compares the result with the package.
in-sync: .venv/installed-dev
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -r nbs pyproject.toml "$$copy" && \
	(cd "$$copy" && "$(CURDIR)/$(BIN)/nbdev-export") && diff -r -x __pycache__ fastdiffusion "$$copy/fastdiffusion"

notebooks: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 MPLBACKEND=agg QUICK_TUTORIALS=1 $(BIN)/nbdev-test --n-workers 2

pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder
	$(if $(filter cpu,$(call get_device,$(BIN)/python)),,$(call test_gpu,$(BIN)/python))

bench-env: .venv/installed-bench

# For a machine with a GPU. Installs and downloads nothing: $(PYTHON) must have the dev requirements.
# With IMAGES=DIRECTORY it also trains on those images, and writes runs/gpu-check/samples.png.
gpu-check: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
gpu-check: export HF_HUB_OFFLINE := 1
gpu-check:
	$(if $(filter cpu,$(call get_device,$(PYTHON))),$(error There is no GPU))
	$(call test_gpu,$(PYTHON))
	$(PYTHON) benchmarks/gpu_speed.py $(if $(IMAGES),--images "$(IMAGES)")

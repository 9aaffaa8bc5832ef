# Each target sets up .venv for itself. `make demo BIN=$CONDA_PREFIX/bin` uses that environment.
PYTHON ?= python3
BIN ?= .venv/bin
# Each folder in it has a check.py, which tries the promises of one release.
RELEASED ?= ../shared/released
# The driver's CUDA version picks the extra. Without a driver there is none. From driver 610 on,
# the version is labelled "CUDA UMD Version".
CUDA := $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA (UMD )?Version *: *([0-9]+).*/\2/p')
# CUDA 13 dropped compute capabilities below 7.5, such as a V100's, whatever its driver reports.
CAPABILITIES := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| grep -E '^[0-9]+\.[0-9]')
NEEDS_12 := $(filter 11 12,$(CUDA))$(filter 5.% 6.% 7.0 7.2,$(CAPABILITIES))
GPU := $(if $(CUDA),$(if $(NEEDS_12),cuda12,cuda13))
# Packages are compiled as they are first imported. Without that, every command would start slowly.
unexport PYTHONDONTWRITEBYTECODE
CHECKS = $(wildcard $(RELEASED)/*/check.py)
# A worker keeps to neighbouring tests, which share fixtures and compiled loops, until it is idle.
PYTEST = $(BIN)/pytest -n auto --dist worksteal
comma := ,
needs = $(if $(filter .venv/bin,$(BIN)),.venv/has-$(1)-$(GPU))

.PHONY: demo test test-gpu test-gpu-quick check-release performance lint
.PRECIOUS: .venv/has-%-$(GPU)

demo: $(call needs,plot)
	mkdir -p demo
	$(BIN)/recon simulate -o demo/scan.h5 --overwrite --pixel-size 5um
	$(BIN)/recon run demo/scan.h5 -o demo/volume.h5 --overwrite
	$(BIN)/recon preview demo/scan.h5 -o demo/slices.png --overwrite

test: $(call needs,test)
	$(PYTEST) --maxprocesses 4 $(ARGS)

test-gpu: $(call needs,test)
	GDSBATCH_REQUIRE_GPU=1 $(PYTEST) --maxprocesses 6 -m gpu $(ARGS)

# Every kernel and engine, once.
test-gpu-quick: $(call needs,test)
	GDSBATCH_REQUIRE_GPU=1 $(PYTEST) --maxprocesses 6 -m "gpu and gpu_quick" $(ARGS)

check-release: $(call needs,test)
	$(if $(CHECKS),,$(error no check.py under $(RELEASED); set RELEASED))
	set -e; for check in $(CHECKS); do $(BIN)/python "$$check"; done

# FOLDER is on the storage to measure. ONLY names some of the benchmarks.
performance: test-gpu
	$(BIN)/python -m benchmarks --write $(ONLY) $(if $(FOLDER),--folder "$(FOLDER)")

lint: $(call needs,test) $(call needs,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/compile_kernels.py

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/has-%-$(GPU): pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --no-compile --editable ".[$*$(if $(GPU),$(comma)$(GPU))]"
	touch $@

# Each target sets up .venv for itself. `make demo BIN=$CONDA_PREFIX/bin` uses that environment.
PYTHON ?= python3
BIN ?= .venv/bin
# The driver's CUDA version picks the extra. Without a driver there is none.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
GPU := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13))
# Packages are compiled as they are first imported. Without that, every command would start slowly.
unexport PYTHONDONTWRITEBYTECODE
comma := ,
needs = $(if $(filter .venv/bin,$(BIN)),.venv/has-$(1)-$(GPU))

.PHONY: demo test test-gpu performance lint
.PRECIOUS: .venv/has-%-$(GPU)

demo: $(call needs,plot)
	mkdir -p demo
	$(BIN)/recon simulate -o demo/scan.h5 --overwrite --pixel-size 5um
	$(BIN)/recon run demo/scan.h5 -o demo/volume.h5 --overwrite
	$(BIN)/recon preview demo/scan.h5 -o demo/slices.png --overwrite

test: $(call needs,test)
	$(BIN)/pytest -n auto --maxprocesses 4 $(ARGS)

test-gpu: $(call needs,test)
	GDSBATCH_REQUIRE_GPU=1 $(BIN)/pytest -m gpu $(ARGS)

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

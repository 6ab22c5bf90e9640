# Every target creates the virtual environment it needs. `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH):$(abspath $(VENV))/tools/bin:/usr/sbin

CSRC := engine_ext/pelton_kernels/csrc
NATIVE_SOURCES := $(wildcard $(addprefix $(CSRC)/*/*.,cu cuh cpp h))
SERVER := $(VENV)/server.installed
DEV := $(VENV)/dev.installed

.PHONY: help install run test test-slow test-gpu lint format check-cuda bench loadtest clean

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12

install: $(DEV) ## Create .venv with the server and the development tools

run: $(SERVER) ## Serve a model; ARGS go to `pelton serve`
	exec $(BIN)/pelton serve $(ARGS)

test: $(DEV) ## Run the quick tests; ARGS go to pytest
	$(BIN)/pytest -m "not slow" $(ARGS)

test-slow: $(DEV) $(VENV)/compat.installed ## Run the tests that `make test` leaves out; installs programs, on Debian
	.ci/install-tools $(VENV)/tools
	$(BIN)/pytest -m slow $(ARGS)

test-gpu: $(DEV) ## Run the GPU tests: as built, on the portable kernels, and under compute-sanitizer
	$(BIN)/pytest -m gpu $(ARGS)
	PELTON_CUDA_ARCH=80 $(BIN)/pytest -m gpu tests/kernels tests/engine/test_gpu.py $(ARGS)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=pelton \
		$(BIN)/pytest -m gpu tests/kernels -k "not billion" $(ARGS)

lint: $(DEV) ## Check style, types, imports and the protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	protos/generate.sh --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES) </dev/null

format: $(DEV) ## Format the Python, C++ and CUDA sources
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

check-cuda: $(DEV) ## Compile the CUDA sources; needs nvcc but no GPU
	.ci/check-cuda $(CSRC)/cuda

bench: $(DEV) ## Run the serving benchmark; ARGS go to `python -m benchmarks.serving`
	$(BIN)/python -m benchmarks.serving $(ARGS)

loadtest: $(VENV)/loadtest.installed ## Load a running server; ARGS go to locust
	$(BIN)/locust --config loadtest/headless.conf $(ARGS)

clean: ## Remove .venv and the tools' caches
	rm -rf $(VENV) build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable ".[$*]"
	@touch $@

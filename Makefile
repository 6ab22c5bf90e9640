# Every target creates the virtual environment it needs. `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH):$(abspath $(VENV))/tools/bin:/usr/sbin

CSRC := engine_ext/pelton_kernels/csrc
NATIVE_SOURCES := $(shell find $(CSRC) -type f)
CONSTRAINTS := $(shell nvidia-smi -L >/dev/null 2>&1 && echo constraints-gpu.txt || echo constraints.txt)
SERVER := $(VENV)/server.installed
DEV := $(VENV)/dev.installed

WORKERS ?= 3
# OpenMP's threads would spin on the cores that the other workers need.
SIDE_BY_SIDE := OMP_WAIT_POLICY=passive $(BIN)/pytest \
	--numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder

.PHONY: help install install-compat run test test-slow test-all test-gpu pin-bits lint format \
	check-cuda wheel bench loadtest clean

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

install: $(DEV) ## Create .venv with the server and the development tools

install-compat: $(VENV)/drafters.installed ## Add the other projects' clients that the slow tests run

run: $(SERVER) ## Serve a model; ARGS go to `pelton serve`
	exec $(BIN)/pelton serve $(ARGS)

test: $(DEV) ## Run the quick tests, WORKERS files at a time; ARGS go to pytest
	$(SIDE_BY_SIDE) -m "not slow" $(ARGS)

test-slow: ONLY := slow and
test-slow: ## Run the tests that `make test` leaves out; installs programs, on Debian
test-all: ## Run the quick tests and the slow ones
# pytest exits with 5 when it has no test to run, which ARGS may cause in one of the two runs.
test-slow test-all: $(DEV) install-compat
	.ci/install-tools $(VENV)/tools
	$(SIDE_BY_SIDE) -m "$(ONLY) not alone" $(ARGS); together=$$?; \
	$(BIN)/pytest -m alone $(ARGS); case $$together$$? in 00 | 05 | 50) ;; *) exit 1 ;; esac

test-gpu: $(DEV) ## Run the GPU tests: as built, on the portable kernels, and under compute-sanitizer
	$(BIN)/pytest -m gpu $(ARGS)
	PELTON_CUDA_ARCH=80 $(BIN)/pytest -m gpu tests/kernels tests/engine/test_gpu.py $(ARGS)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=pelton \
		$(BIN)/pytest -m gpu tests/kernels -k "not billion and not recorded and not posted" $(ARGS)

pin-bits: $(DEV) install-compat ## Renew the digests of this machine's answers, after a change to them
	$(BIN)/python -m tests.engine.pinned_bits

# mypy reads speculators, which an example imports.
lint: $(DEV) install-compat ## Check style, types, imports and the protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	protos/generate.sh --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES) </dev/null

format: $(DEV) ## Format the sources, and write the docs' tables of options
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python -m tests.docs.option_tables
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

check-cuda: $(DEV) ## Compile the CUDA sources for Ampere, Hopper and Blackwell; needs no GPU
	.ci/check-cuda $(CSRC)/cuda

wheel: $(SERVER) ## Build a wheel with the compiled kernels in dist/; ARGS="--device cpu" leaves CUDA out
	$(BIN)/python deploy/build_wheel.py $(ARGS)

bench: $(DEV) ## Run the serving benchmark; ARGS go to `python -m benchmarks.serving`
	$(BIN)/python -m benchmarks.serving $(ARGS)

loadtest: $(VENV)/loadtest.installed ## Load a running server; ARGS go to locust
	$(BIN)/locust --config loadtest/headless.conf $(ARGS)

clean: ## Remove .venv and the tools' caches
	rm -rf $(VENV) build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# The drafters' references. Their own pins would hold back the packages that they import.
$(VENV)/drafters.installed: Makefile $(VENV)/compat.installed
	$(BIN)/pip install --no-deps dflash==0.1.0 hs-connectors==0.9.0 speculators==0.9.0
	@touch $@

$(VENV)/%.installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(BIN)/pip install --constraint $(CONSTRAINTS) --editable ".[$*]"
	@touch $@

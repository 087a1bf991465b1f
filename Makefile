PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
WORKERS := -n auto --maxprocesses 4
OP_TABLE := $(patsubst %,tests/ops/test_%.py,values derivatives vmap invalid_calls)

.PHONY: serve test lint soak fuzz cluster-check generated bench bench-kernels bench-wire bench-sweep bench-corners
.PHONY: bench-applications bench-small-work bench-programs bench-growth bench-large bench-isolation
.PHONY: gpu-emulated gpu-check gpu-install gpu-kernels gpu-large gpu-bench gpu-ops

serve: .venv/.serve
	$(BIN)/opserve serve

test: .venv/.dev
	$(BIN)/pytest -q $(WORKERS) --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/.dev
	$(BIN)/python -m tests.soak

SEED := 1
fuzz: .venv/.dev
	FUZZ_CASES=10000 FUZZ_SEED=$(SEED) $(BIN)/pytest -q tests/service/test_fuzz.py
	$(BIN)/python -m tests.ops.support.guard_pages $(SEED) 40

ISOLATED = $(BIN)/python -m tests.support.network_namespace
cluster-check: .venv/.dev
	$(ISOLATED) pytest -q --ray tests/cluster/on_cluster.py tests/sdk tests/test_examples.py
	$(ISOLATED) benchmarks.suites.cluster

generated: .venv/.dev
	$(BIN)/python -m tools.reference > docs/ops.md
	$(BIN)/python -m tools.stubs

# Each suite runs even if an earlier one fails.
bench:
	$(MAKE) --keep-going --jobs 1 bench-kernels bench-wire bench-sweep

bench-wire: .venv/.bench .venv/triton/.installed
	$(BIN)/python -m benchmarks.suites.wire .venv/triton

# Under NumPy 2, Triton's outputs come back empty, and NumPy 1 is built for no newer Python.
TRITON_PYTHON ?= python3.12
.venv/triton/.installed: | $(BIN)/python
	$(TRITON_PYTHON) -m venv .venv/triton
	.venv/triton/bin/pip install --quiet nvidia-pytriton "numpy<2"
	touch $@

bench-kernels bench-sweep bench-applications bench-small-work: bench-%: .venv/.bench
	$(BIN)/python -m benchmarks.suites.$(subst -,_,$*) $(ARGS)

bench-corners: .venv/.bench
	$(BIN)/python -m benchmarks.suites.edge_cases $(ARGS)

bench-programs: .venv/.serve
	$(BIN)/python -m benchmarks.suites.programs

bench-isolation: .venv/.dev
	$(BIN)/python -m benchmarks.suites.isolation $(ARGS)

bench-growth: .venv/.dev
	$(BIN)/python -m benchmarks.suites.scaling

bench-large: .venv/.serve
	$(BIN)/python -m tests.gpu.large_tensors

# The second sanitizer runs even if the first reports an error.
gpu-emulated: .venv/.dev
	status=0; for sanitizer in address thread; do \
	    $(BIN)/pytest -q $(WORKERS) --emulate $$sanitizer $(OP_TABLE) $(ARGS) || status=1; \
	done; exit $$status

# Each step runs even if an earlier one fails. The timeouts leave one minute of ten for installing.
KERNELS_SECONDS := 100
LARGE_SECONDS := 50
BENCH_SECONDS := 270
OPS_SECONDS := 90
# A GPU host's own Python, which has its PyTorch, may be as old as 3.12.
INSTALL = $(BIN)/python -m pip install --quiet --ignore-requires-python --editable ".[gpu,dev]"
run_with_timeout = timeout --verbose --foreground --signal INT --kill-after 20 $(1) $(BIN)/python -m
ON_GPU := pytest -q --tb short --device gpu -n auto --maxprocesses 16 --dist worksteal

gpu-check:
	$(MAKE) --keep-going --jobs 1 gpu-install gpu-kernels gpu-large gpu-bench gpu-ops

gpu-install: | $(BIN)/python
	$(INSTALL)

# These tests are parametrized by sanitizer, so on a real GPU one of the two is deselected.
gpu-kernels:
	$(call run_with_timeout,$(KERNELS_SECONDS)) $(ON_GPU) -k "not thread" \
	    tests/gpu/test_kernels.py tests/test_examples.py

gpu-large:
	$(call run_with_timeout,$(LARGE_SECONDS)) tests.gpu.large_tensors --device gpu:0

gpu-bench:
	$(call run_with_timeout,$(BENCH_SECONDS)) benchmarks.suites.gpu $(ARGS)

# Tests that have not begun in time are skipped. Those that have get 20 seconds more.
gpu-ops:
	$(call run_with_timeout,$$(($(OPS_SECONDS) + 20))) $(ON_GPU) --tb line --maxfail 50 \
	    -p tests.gpu.time_limit --skip-after $(OPS_SECONDS) tests/ops

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# .venv/.dev, .venv/.jobs and .venv/.bench install the extra of that name.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# The project's commands. Each one first installs what it lacks, and says so.

JOBS ?= $(shell nproc)
DIST ?= dist
BIN := $(CURDIR)/.venv/bin
TARGET ?= cuda
# Threads that spin while they wait would starve the other test processes.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile
# With relative paths, the builds below share their compiled objects.
export CCACHE_BASEDIR ?= $(CURDIR)

.PHONY: demo test test-gpu test-aarch64 setup build bench conformance lint wheel portable-wheel matrix
.NOTPARALLEL:

demo: build
	$(BIN)/python examples/sentence_search.py

test: build
	ctest --test-dir build --parallel $(JOBS) --no-tests=error --output-on-failure
	$(PYTEST) $(PYTEST_ARGS)
	$(PYTEST) tests/gpu $(PYTEST_ARGS)
	$(PYTEST) tests/device $(PYTEST_ARGS)

# Runs the CUDA kernels on an NVIDIA GPU. For another vendor's, pass TARGET=opencl.
test-gpu: build
	FERRULE_TEST_TARGET=$(TARGET) $(BIN)/python -m pytest tests/gpu $(PYTEST_ARGS)

# Saves models for NEON, and runs them with a cross-built ferrule-run under qemu-user.
test-aarch64: build
	@scripts/setup.sh aarch64
	cmake -S . -B build-aarch64 -G Ninja -DFERRULE_RUNTIME_ONLY=ON --toolchain cmake/aarch64.cmake
	cmake --build build-aarch64 --parallel $(JOBS)
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses $(JOBS) tests/aarch64 $(PYTEST_ARGS)

setup:
	@scripts/setup.sh test

build: build/build.ninja
	cmake --build build --parallel $(JOBS)

build/build.ninja: | setup
	cmake -S . -B build -G Ninja

bench: build
	@scripts/setup.sh bench
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

conformance: build
	$(BIN)/python -m tests.conformance --jobs $(JOBS) --page docs/operators.md $(CONFORMANCE_ARGS)

lint: build/build.ninja
	@scripts/setup.sh lint
	JOBS=$(JOBS) scripts/lint.sh

# The compiler goes by CMake's name for it, so that ccache finds the objects of `make build`.
wheel: setup
	CXX=$${CXX:-c++} $(BIN)/python -m pip wheel --no-build-isolation --no-deps --wheel-dir $(DIST) \
	  --config-settings build-dir=build-wheel .

portable-wheel: setup
	@scripts/setup.sh portable
	scripts/portable_wheel.sh $(DIST)

# Tests one wheel on every supported torch: the portable one, unless WHEEL names another.
matrix: setup
ifndef WHEEL
	rm -rf build-matrix/dist
	$(MAKE) portable-wheel DIST=build-matrix/dist
endif
	$(BIN)/python -m scripts.matrix $(or $(WHEEL),build-matrix/dist/*.whl) --jobs $(JOBS) $(MATRIX_ARGS)

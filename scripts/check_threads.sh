#!/usr/bin/env bash
# Builds the runtime and its tests with ThreadSanitizer in build-threads/, and runs them. Any report
# fails. The tests' kernels are C++ functions, so their reads and writes are watched too.
# Arguments go to GoogleTest: --gtest_repeat=50 tries more interleavings.
set -euo pipefail
cd "$(dirname "$0")/.."

cmake -S . -B build-threads -G Ninja -DFERRULE_IN_PLACE=OFF -DCMAKE_BUILD_TYPE=Threads \
  -DCMAKE_CXX_FLAGS="-fsanitize=thread -g1" -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
cmake --build build-threads --target runtime_tests --parallel "${JOBS:-$(nproc)}"
# The sanitizer cannot follow threads that start after a fork, and older ones crash on fully
# randomised addresses.
GTEST_FILTER='-*Fork' TSAN_OPTIONS=halt_on_error=1 \
  setarch "$(uname -m)" -R build-threads/tests/cpp/runtime_tests "$@"

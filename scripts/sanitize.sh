#!/usr/bin/env bash
# Builds the C++ tests with ASan and UBSan in build-sanitize/, and runs them. Any report fails.
# Usage: scripts/sanitize.sh [FOLDER], where FOLDER limits it to one folder of tests/cpp.
set -euo pipefail
cd "$(dirname "$0")/.."
jobs=${JOBS:-$(nproc)}

cmake -S . -B build-sanitize -G Ninja -DFERRULE_SANITIZE=ON
cmake --build build-sanitize --parallel "$jobs" ${1:+--target "$1_tests"}
# The schedules run with the tiles of one instruction set: the others take the same paths.
GTEST_FILTER='-Tiles/*/avx2:Tiles/*/neon' ASAN_OPTIONS=check_initialization_order=1 \
  UBSAN_OPTIONS=print_stacktrace=1 \
  ctest --test-dir build-sanitize --parallel "$jobs" --no-tests=error --output-on-failure \
  ${1:+--tests-regex "^$1\$"}

#!/usr/bin/env bash
# Runs every linter, even after one has failed. `make lint` installs them and configures build/.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
status=0

sources() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

check() {
  echo "== $1"
  "${@:2}" || status=1
}

# tidy NAME FLAGS... <FILES: clang cannot read the build's precompiled header, so it gets its own.
tidy() {
  local header=$PWD/build/tidy-$1.pch
  clang++-22 -std=c++20 -fpch-instantiate-templates "${@:2}" -x c++-header cmake/standard_headers.h \
    -o "$header" || return
  xargs -0 .venv/bin/python scripts/tidy.py "$header" "${JOBS:-$(nproc)}"
}

# The build makes one unit of tools/run.
product_sources() {
  printf '%s\0' build/tools/CMakeFiles/run_objects.dir/Unity/*.cxx
  sources 'src/*.cpp'
}

# These are built against an installed Ferrule, so the build has no commands for them.
tidy_hosts() {
  local includes=(-Iinclude -isystem build/third_party)
  clang-tidy-22 --quiet examples/c/*.c -- -std=c99 "${includes[@]}" &&
    clang-tidy-22 --quiet tests/hosts/*.cpp -- -std=c++17 "${includes[@]}"
}

# Its test builds it, against the headers that come with a CUDA build of torch.
tidy_emulator() {
  local folder includes=()
  for folder in .venv/lib/python*/site-packages/nvidia/*/include; do
    [[ -d $folder ]] && includes+=(-isystem "$folder")
  done
  ((${#includes[@]})) || return 0
  clang-tidy-22 --quiet tests/gpu/emulator/driver.cpp -- -std=c++20 "${includes[@]}" \
    -DEMULATOR_FOLDER='""' -DEMULATOR_COMPILE='""'
}

check "ruff format" .venv/bin/ruff format --check
check "ruff check" .venv/bin/ruff check
check "clang-format" xargs -0 \
  clang-format-22 --dry-run --Werror < <(sources '*.c' '*.cpp' '*.h' '*.hpp')
check "mypy" .venv/bin/mypy python/ferrule
check "clang-tidy" tidy src < <(product_sources)
check "clang-tidy, tests" tidy tests -DFERRULE_FOR_TESTS < <(sources 'tests/*.cpp' ':!tests/hosts' ':!tests/gpu')
check "clang-tidy, hosts" tidy_hosts
check "clang-tidy, emulator" tidy_emulator
exit $status

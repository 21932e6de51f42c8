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

# tidy FOLDER FLAGS...: clang cannot read the build's precompiled header, so it gets its own.
tidy() {
  local place=build/tidy-$1
  mkdir -p "$place"
  sed -E 's/ -include [^ ]*cmake_pch\.hxx//' build/compile_commands.json >"$place/compile_commands.json"
  clang++-22 -std=c++20 -fpch-instantiate-templates "${@:2}" -x c++-header cmake/standard_headers.h \
    -o "$place/headers.pch" || return
  sources "$1/*.cpp" | xargs -0 -n 1 -P "${JOBS:-$(nproc)}" clang-tidy-22 -p "$place" --quiet \
    --extra-arg={-Xclang,-fno-validate-pch,-include-pch,"$PWD/$place/headers.pch"}
}

check "ruff format" .venv/bin/ruff format --check
check "ruff check" .venv/bin/ruff check
check "clang-format" xargs -0 \
  clang-format-22 --dry-run --Werror < <(sources '*.c' '*.cpp' '*.h' '*.hpp')
check "mypy" .venv/bin/mypy python/ferrule
check "clang-tidy" tidy src
check "clang-tidy, tests" tidy tests -DFERRULE_FOR_TESTS
exit $status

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

check "ruff format" .venv/bin/ruff format --check
check "ruff check" .venv/bin/ruff check
check "clang-format" xargs -0 \
  clang-format-22 --dry-run --Werror < <(sources '*.c' '*.cpp' '*.h' '*.hpp')
check "mypy" .venv/bin/mypy python/ferrule
check "clang-tidy" xargs -0 -n 1 -P "${JOBS:-$(nproc)}" \
  clang-tidy-22 -p build --quiet < <(sources '*.cpp')
exit $status

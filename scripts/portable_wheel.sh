#!/usr/bin/env bash
# Builds the manylinux_2_28 wheel into a folder. `make portable-wheel` installs the tools first.
# Usage: scripts/portable_wheel.sh FOLDER. SYSROOT may name a glibc 2.28 to use instead of
# conda-forge's.
set -euo pipefail
cd "$(dirname "$0")/.."
dist=${1:?usage: scripts/portable_wheel.sh FOLDER}
machine=$(uname -m)
most_bytes=50000000

fetch_sysroot() {
  local place=$PWD/build-portable/glibc
  SYSROOT=$place/$machine-conda-linux-gnu/sysroot
  [[ -f $place/complete ]] && return 0
  if ! command -v micromamba >/dev/null; then
    echo "The portable wheel links against glibc 2.28, which micromamba fetches from conda-forge." \
      "Put micromamba on PATH (with conda: conda install -c conda-forge micromamba), or set SYSROOT" \
      "to a root folder with that glibc's development files. \`make wheel\` needs neither." >&2
    exit 1
  fi
  echo "Fetching glibc 2.28 from conda-forge into $place"
  rm -rf "$place"
  micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$place" \
    "sysroot_linux-${machine/x86_64/64}=2.28"
  touch "$place/complete"
}

[[ ${SYSROOT:-} ]] || fetch_sysroot
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The compiler goes by CMake's name for it, so that ccache finds the objects of `make build`.
CXX=${CXX:-c++} .venv/bin/python -m pip wheel --no-build-isolation --no-deps --wheel-dir "$scratch" \
  --config-settings build-dir=build-portable \
  --config-settings cmake.define.FERRULE_SYSROOT="$(realpath "$SYSROOT")" .

# This gives the wheel its tag, or fails if any binary needs more than the tag promises.
PATH=$PWD/.venv/bin:$PATH auditwheel repair --plat "manylinux_2_28_$machine" --only-plat \
  --wheel-dir "$scratch/audited" "$scratch"/*.whl
wheel=$(echo "$scratch"/audited/*.whl)
bytes=$(stat --format %s "$wheel")
if ((bytes >= most_bytes)); then
  echo "The wheel has $bytes bytes, and must stay under $most_bytes" >&2
  exit 1
fi
mkdir -p "$dist"
mv "$wheel" "$dist"
echo "Built $dist/${wheel##*/}, $bytes bytes"

#!/usr/bin/env bash
# Installs what a checkout lacks: Debian packages, .venv, and Ferrule as an editable package in it.
# Usage: scripts/setup.sh test|lint|bench|portable|aarch64. Silent when nothing is missing.
set -euo pipefail
cd "$(dirname "$0")/.."
purpose=${1:?usage: scripts/setup.sh test|lint|bench|portable|aarch64}
venv=.venv/bin

install_debian_packages() {
  local package missing=() sudo=()
  # Elsewhere the user provides the equivalents, and CMake names any that it cannot find.
  command -v dpkg-query >/dev/null || return 0
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing Debian packages with ${sudo[*]:+sudo }apt-get: ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

create_environment() {
  [[ -x $venv/uv ]] && return 0
  echo "Creating the Python environment .venv, with uv to install into it"
  "${PYTHON:-python3}" -m venv .venv
  $venv/python -m pip install --quiet uv packaging
}

install_python_packages() {
  local listing missing
  listing=$($venv/python scripts/missing_requirements.py "$purpose")
  [[ $listing ]] || return 0
  mapfile -t missing <<<"$listing"
  echo "Installing Python packages into .venv: ${missing[*]}"
  $venv/uv pip install --python $venv/python "${missing[@]}"
}

# Only a path and the entry points are installed; `make build` puts the libraries on that path.
install_ferrule() {
  local stamp=.venv/installed-pyproject.toml
  cmp -s pyproject.toml $stamp && return 0
  echo "Installing this checkout into .venv as an editable package"
  $venv/uv pip install --quiet --python $venv/python --no-build-isolation --no-deps --editable .
  cp pyproject.toml $stamp
}

packages=(
  ca-certificates ccache cmake g++ git libgmock-dev libgtest-dev libmlir-22-dev libxxhash-dev
  libzstd-dev lld lld-22 llvm-22-dev ninja-build nlohmann-json3-dev ocl-icd-libopencl1 oclgrind
  opencl-c-headers pkgconf pocl-opencl-icd python3-dev python3-venv zlib1g-dev
)
[[ $purpose == bench ]] && packages+=(libclblast1)
[[ $purpose == lint ]] && packages+=(clang-22 clang-format-22 clang-tidy-22)
if [[ $purpose == aarch64 ]]; then
  packages+=(g++-aarch64-linux-gnu qemu-user)
  purpose=test
fi

install_debian_packages "${packages[@]}"
create_environment
install_python_packages
install_ferrule

#!/usr/bin/env bash
# Installs Ferrule as its users do, from a wheel and from git, and runs it away from the checkout.
# The install from git takes the last commit. Both borrow torch from .venv.
# The wheel is the portable one if micromamba is on PATH, and is left in build-packaging/.
# Usage: scripts/check_packaging.sh [wheel], where `wheel` leaves out the install from git.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
python=$checkout/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# install_and_run NAME PIP_ARGUMENTS...
install_and_run() {
  local place=$scratch/$1
  "$python" -m venv --without-pip "$place"
  "$python" -m pip --python "$place/bin/python" install --quiet --no-deps "${@:2}"
  # A folder named in a .pth file has its own .pth files ignored, so the checkout stays hidden.
  site_packages "$python" >"$(site_packages "$place/bin/python")/borrowed.pth"
  cp -r examples scripts/check_installed.py "$place"
  # With an empty PATH, no compiler or linker can be found.
  local run=(env -C "$place" -u PYTHONPATH PATH= FERRULE_CACHE_DIR="$place/cache" bin/python)
  "${run[@]}" check_installed.py
  "${run[@]}" examples/sentence_search.py | tee "$place/output"
  grep -q '^Answer: .*bread' "$place/output"
}

# use_from_c NAME: builds the C example against that installation, with CMake and with pkg-config.
use_from_c() (
  cd "$scratch/$1"
  bin/ferrule-run model.ferrule --describe | grep -F 'float32[5, 30]'
  prefix=$(bin/ferrule prefix)
  cmake -S examples/c -B host -G Ninja -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
  cmake --build host >/dev/null
  export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
  for package in ferrule ferrule-static; do
    cc examples/c/predict.c $(pkg-config --cflags --libs $package) -Wl,-rpath,"$prefix" -o host/$package
  done
  for host in predict ferrule ferrule-static; do
    host/$host model.ferrule $(seq 100) >host/$host.output
    cmp host/predict.output host/$host.output
  done
  (($(wc -w <host/predict.output) == 150))
)

echo "== A source build without MLIR names the command that installs it"
if "$python" -m pip wheel --no-build-isolation --no-deps -w "$scratch" . \
  --config-settings cmake.define.FERRULE_LLVM_CONFIG="$scratch/absent" >"$scratch/log" 2>&1 ||
  ! grep 'apt-get install libmlir' "$scratch/log"; then
  cat "$scratch/log"
  exit 1
fi

echo "== A wheel, without the model hub"
target=wheel
command -v micromamba >/dev/null && target=portable-wheel
rm -rf build-packaging
make $target DIST=build-packaging
HF_HUB_OFFLINE=1 HF_HOME=$scratch/no-models install_and_run wheel build-packaging/*.whl
use_from_c wheel
[[ ${1:-} == wheel ]] && exit

echo "== pip install git+file://"
# pip clones into TMPDIR. With relative paths and the same compiler, ccache knows the sources.
TMPDIR=$scratch CCACHE_BASEDIR=$scratch CXX=${CXX:-c++} \
  install_and_run git --config-settings build-dir=build-wheel "git+file://$checkout"

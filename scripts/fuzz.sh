#!/usr/bin/env bash
# usage: scripts/fuzz.sh [SECONDS [TARGET...]]
# Runs each target of tests/fuzz under libFuzzer, ASan and UBSan, by default for 60 seconds. The
# corpus grows in build-fuzz/corpus. A failing input is left in build-fuzz/, and
# `build-fuzz/TARGET INPUT` repeats it. Needs `make setup`, clang-22 and libclang-rt-22-dev.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:-60}
targets=("${@:2}")
((${#targets[@]} > 0)) || targets=(file_loader graph_parser schema_parser)

file_loader=(src/runtime/*.cpp src/runtime/model/*.cpp)
graph_parser=(src/ops/{parser,scanner}.cpp src/graph/{dtype,expr*}.cpp)
schema_parser=(src/schema/*.cpp)

dlpack=$(.venv/bin/python -c \
  "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])")
flags=(-std=c++20 -O1 -gline-tables-only -ffunction-sections -D_GLIBCXX_ASSERTIONS -DXXH_INLINE_ALL
  -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all
  -Isrc -Iinclude -isystem "$dlpack/3rdparty/dlpack/include" -isystem "$dlpack/include")
compiler=(clang++-22)
command -v ccache >/dev/null && compiler=(ccache clang++-22)

if [[ ! -d build-fuzz/corpus ]]; then
  mkdir -p build-fuzz/seeds/{file_loader,graph_parser,schema_parser}
  .venv/bin/python tests/fuzz/write_seeds.py build-fuzz/seeds
  mv build-fuzz/seeds build-fuzz/corpus
fi

for target in "${targets[@]}"; do
  declare -n sources=$target
  objects=()
  for source in "${sources[@]}" "tests/fuzz/$target.cpp"; do
    objects+=("build-fuzz/${source//\//-}.o")
    printf '%s\0' "$source" -o "${objects[-1]}"
  done >build-fuzz/jobs
  xargs -0 -n 3 -P "${JOBS:-$(nproc)}" "${compiler[@]}" "${flags[@]}" -c <build-fuzz/jobs
  clang++-22 "${flags[@]}" -Wl,--gc-sections "${objects[@]}" -o "build-fuzz/$target"

  options=(-max_total_time="$seconds" -timeout=10 -artifact_prefix="build-fuzz/$target-")
  [[ -f tests/fuzz/$target.dict ]] && options+=(-dict="tests/fuzz/$target.dict")
  "build-fuzz/$target" "${options[@]}" "build-fuzz/corpus/$target"
done

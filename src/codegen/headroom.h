// LLVM and MLIR do not survive a failed allocation: they are built without exceptions, and MLIR
// does not check what malloc returns. So a shortage has to be found before they are entered.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace ferrule::codegen {

/// Throws std::bad_alloc unless so many threads could each have several times what one chunk of
/// kernels needs. Only a page of each is touched, so asking is cheap.
inline void requireHeadroom(size_t threads = 1) {
  constexpr size_t kBytesPerThread = size_t{64} << 20;
  // Separate blocks, since a system that overcommits still refuses one that exceeds its memory.
  std::vector<std::unique_ptr<std::byte[]>> blocks(threads);  // NOLINT(*-avoid-c-arrays)
  for (auto& block : blocks) {
    block = std::make_unique_for_overwrite<std::byte[]>(kBytesPerThread);  // NOLINT(*-c-arrays)
    *static_cast<volatile std::byte*>(block.get()) = {};  // or the allocation may be elided
  }
}

}  // namespace ferrule::codegen

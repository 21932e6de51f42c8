#include "runtime/gpu/memory.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "runtime/checked.h"

namespace ferrule::runtime::gpu {

int64_t Spares::sizeFor(int64_t bytes) {
  constexpr uint64_t kLeastStep = 512;
  const uint64_t step = std::max(std::bit_floor(static_cast<uint64_t>(bytes)) / 8, kLeastStep);
  return roundUp(bytes, static_cast<int64_t>(step));
}

Memory Spares::take(int64_t size) {
  const std::scoped_lock lock(mutex_);
  const auto found = bySize_.find(size);
  if (found == bySize_.end() || found->second.empty()) return nullptr;
  Memory memory = std::move(found->second.back());
  found->second.pop_back();
  bytes_ -= size;
  return memory;
}

void Spares::keep(Memory memory) noexcept {
  const int64_t size = memory.get_deleter().bytes;
  const std::scoped_lock lock(mutex_);
  try {
    bySize_[size].push_back(std::move(memory));
    bytes_ += size;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is freed instead
  }
}

bool Spares::trim() {
  const std::scoped_lock lock(mutex_);
  bySize_.clear();
  return std::exchange(bytes_, 0) > 0;
}

int64_t Spares::bytes() {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

}  // namespace ferrule::runtime::gpu

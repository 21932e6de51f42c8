#include "kernel/plan/arena.h"

#include <algorithm>

namespace ferrule::kernel {
namespace {

int64_t typicalBytes(const std::vector<Expr>& slot) {
  int64_t most = 0;
  for (const Expr& bytes : slot) most = std::max(most, bytes.hint());
  return most;
}

/// The smallest free slot that fits, or else the largest; of equals, the one most likely in cache.
size_t takeSlot(Arena& arena, std::vector<size_t>& free, int64_t bytes) {
  if (free.empty()) {
    arena.slots.emplace_back();
    return arena.slots.size() - 1;
  }
  const auto best = std::ranges::min_element(free, {}, [&](size_t slot) {
    const int64_t spare = typicalBytes(arena.slots[slot]) - bytes;
    return std::pair(spare < 0, std::abs(spare));
  });
  const size_t slot = *best;
  free.erase(best);
  return slot;
}

}  // namespace

Arena planArena(const Plan& plan, const std::vector<std::vector<int>>& steps) {
  std::map<int, size_t> lastUse;
  for (size_t step = 0; step < steps.size(); ++step) {
    for (const int buffer : steps[step]) lastUse[buffer] = step;
  }
  Arena arena;
  std::vector<size_t> free;
  for (size_t step = 0; step < steps.size(); ++step) {
    for (const int id : steps[step]) {
      const Buffer& buffer = plan.buffers[id];
      if (buffer.space != Buffer::Space::Temporary || arena.slotOf.contains(id)) continue;
      const Expr bytes = buffer.elements * byteSize(buffer.dtype);
      std::vector<Expr>& slot = arena.slots[arena.slotOf[id] = takeSlot(arena, free, bytes.hint())];
      if (std::ranges::find(slot, bytes) == slot.end()) slot.push_back(bytes);
    }
    for (const int id : steps[step]) {
      if (arena.slotOf.contains(id) && lastUse[id] == step)
        free.insert(free.begin(), arena.slotOf[id]);
    }
  }
  return arena;
}

}  // namespace ferrule::kernel

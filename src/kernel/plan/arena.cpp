#include "kernel/plan/arena.h"

#include <algorithm>

namespace ferrule::kernel {
namespace {

/// The memory of one temporary buffer, or of all the buffers of a cell.
struct Lifetime {
  std::set<int> buffers;
  size_t first = 0;
  size_t last = 0;
  bool grows = false;
};

Expr bytesOf(const Buffer& buffer) { return buffer.elements * byteSize(buffer.dtype); }

/// In the order in which they start.
std::vector<Lifetime> findLifetimes(const Plan& plan, bool prepares) {
  std::vector<Lifetime> lifetimes;
  std::map<int, size_t> positions;  // by buffer, or by cell from -1 down
  std::vector<size_t> begins;
  for (size_t step = 0; step < plan.kernels.size(); ++step) {
    const Kernel& kernel = plan.kernels[step];
    if (kernel.prepares != prepares) continue;
    for (const int id : buffersUsed(plan, kernel)) {
      const Buffer& buffer = plan.buffers[id];
      if (buffer.space != Buffer::Space::Temporary) continue;
      const auto [found, fresh] =
          positions.try_emplace(buffer.cell < 0 ? id : -1 - buffer.cell, lifetimes.size());
      if (fresh) lifetimes.push_back({.first = step});
      Lifetime& lifetime = lifetimes[found->second];
      lifetime.buffers.insert(id);
      lifetime.last = step;
      lifetime.grows |= buffer.measured;
    }
    if (kernel.anchor == nullptr) continue;
    if (kernel.anchor->is<prim::Begin>()) begins.push_back(step);
    if (!kernel.anchor->is<prim::End>()) continue;
    // What a region uses from outside is needed again if the region repeats.
    for (Lifetime& lifetime : lifetimes) {
      if (lifetime.first <= begins.back() && lifetime.last > begins.back()) lifetime.last = step;
    }
    begins.pop_back();
  }
  return lifetimes;
}

/// The smallest free slot that fits, or else the largest; of equals, the one most likely in cache.
size_t takeSlot(Arena& arena, std::vector<size_t>& free, int64_t bytes) {
  if (free.empty()) {
    arena.slots.emplace_back();
    return arena.slots.size() - 1;
  }
  const auto best = std::ranges::min_element(free, {}, [&](size_t slot) {
    const int64_t spare = arena.slots[slot].typicalBytes() - bytes;
    return std::pair(spare < 0, std::abs(spare));
  });
  const size_t slot = *best;
  free.erase(best);
  return slot;
}

}  // namespace

int64_t Arena::Slot::typicalBytes() const {
  int64_t most = 0;
  for (const Expr& size : bytes) most = std::max(most, size.hint());
  return most;
}

Arena planArena(const Plan& plan, bool prepares) {
  Arena arena;
  std::map<bool, std::vector<size_t>> free;  // by whether they grow
  std::multimap<size_t, size_t> taken;       // slots, by their last step
  for (const Lifetime& lifetime : findLifetimes(plan, prepares)) {
    for (; !taken.empty() && taken.begin()->first < lifetime.first; taken.erase(taken.begin())) {
      std::vector<size_t>& list = free[arena.slots[taken.begin()->second].grows];
      list.insert(list.begin(), taken.begin()->second);
    }
    const int64_t typical = bytesOf(plan.buffers[*lifetime.buffers.begin()]).hint();
    const size_t number = takeSlot(arena, free[lifetime.grows], typical);
    taken.emplace(lifetime.last, number);
    Arena::Slot& slot = arena.slots[number];
    slot.grows = lifetime.grows;
    for (const int id : lifetime.buffers) {
      arena.slotOf[id] = number;
      const Expr bytes = bytesOf(plan.buffers[id]);
      if (std::ranges::count(slot.bytes, bytes) == 0) slot.bytes.push_back(bytes);
    }
  }
  return arena;
}

}  // namespace ferrule::kernel

// Plans the memory of temporary buffers ahead of the call.
#pragma once

#include <map>
#include <vector>

#include "kernel/plan/plan.h"

namespace ferrule::kernel {

/// Buffers whose lifetimes do not overlap share a slot, which is as large as the largest of them.
/// Slots follow one another, so the plan holds for every value of the symbolic sizes.
struct Arena {
  struct Slot {
    std::vector<Expr> bytes;  ///< of each of its buffers
    /// It holds buffers whose sizes depend on data, so it is a block of its own that can grow.
    bool grows = false;

    int64_t typicalBytes() const;
  };
  std::vector<Slot> slots;
  std::map<int, size_t> slotOf;  ///< by buffer
};

/// For the kernels that prepare the weights, or for the others.
Arena planArena(const Plan& plan, bool prepares);

}  // namespace ferrule::kernel

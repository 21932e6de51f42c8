// Plans the memory of temporary buffers ahead of the call.
#pragma once

#include <map>
#include <vector>

#include "kernel/plan/plan.h"

namespace ferrule::kernel {

/// Buffers whose lifetimes do not overlap share a slot, which is as large as the largest of them.
/// Slots follow one another, so the plan holds for every value of the symbolic sizes.
struct Arena {
  std::vector<std::vector<Expr>> slots;  ///< the sizes in bytes of each slot's buffers
  std::map<int, size_t> slotOf;          ///< by buffer
};

/// `steps` lists, in order, the buffers that each kernel uses.
Arena planArena(const Plan& plan, const std::vector<std::vector<int>>& steps);

}  // namespace ferrule::kernel

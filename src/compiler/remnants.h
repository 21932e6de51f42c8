// Finds the weights that packing only rearranges, so that a host can drop the originals.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "kernel/plan/plan.h"
#include "runtime/program.h"

namespace ferrule {

/// The remnants of each weight that the prepared buffers hold in full and that calls do not read.
/// `prepared` gives the position in the program of each such buffer of the plan.
std::vector<runtime::Remnant> findRemnants(const Graph& graph, const kernel::Plan& plan,
                                           const std::map<int, uint32_t>& prepared,
                                           const runtime::Program& program);

}  // namespace ferrule

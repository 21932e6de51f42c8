// Lays a planned graph out as the runtime's data: weights, entries, steps and their memory.
#pragma once

#include <vector>

#include "kernel/schedules/writer.h"
#include "runtime/program.h"

namespace ferrule {

/// Everything but the code and the messages. There is one launch per kernel of the plan.
runtime::Program assemble(const Graph& graph, const kernel::Plan& plan,
                          const std::vector<kernel::Launch>& launches, bool isForGpu = false);

}  // namespace ferrule

// The steps of planning, in the order in which `makePlan` takes them.
#pragma once

#include <vector>

#include "graph/analysis.h"
#include "kernel/plan/plan.h"

namespace ferrule::kernel {

/// By node id, whether the value goes to memory. It does where computing it inside its users would
/// repeat work, and where a schedule needs it there.
std::vector<bool> chooseStored(const Graph& graph, const std::vector<Known>& known);

/// Stores further values, until none is computed from more than `most` stored ones.
void limitReads(const Graph& graph, size_t most, std::vector<bool>& stored);

/// Gives each stored value a buffer, a layout and a kernel of its own. A Scatter writes in place
/// where nothing reads its base any more.
Plan assignStorage(const Graph& graph, const std::vector<Known>& known,
                   const std::vector<bool>& stored);

/// Moves a loop that alone reads a contraction's result into that contraction's kernel.
void fuseEpilogues(Plan& plan, const Limits& limits);

/// Joins consecutive loops that work row by row, as those of a softmax or a norm do.
void fuseRows(Plan& plan, const Limits& limits);

/// Computes the new contents of an input in that input, where nothing needs the old ones any more.
void writeInPlace(Plan& plan);

}  // namespace ferrule::kernel

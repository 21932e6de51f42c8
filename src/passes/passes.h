// The graph passes, and the order in which they run.
#pragma once

#include <functional>
#include <string_view>

#include "graph/graph.h"

namespace ferrule::passes {

/// Computes a value that repeats along an axis once, and broadcasts the result. Without it, work on
/// broadcast weights would be folded, and stored, at the size of the activations.
Graph narrowBroadcasts(const Graph& graph);

/// Folds a long outer axis in two steps: short pieces of it, and then their results. A reduction's
/// threads share out its results, so one step would leave them few tasks, each striding through
/// all of memory. The pieces depend only on the sizes, and so does the rounding.
Graph splitReductions(const Graph& graph);

/// The same for a few long rows, each of which would otherwise occupy one group of a GPU's threads.
Graph splitLongRows(const Graph& graph);

/// Turns pointwise convolutions into matmuls, and gives those with few input channels longer
/// contiguous runs to multiply.
Graph simplifyConvolutions(const Graph& graph);

/// The left operands that the processor's dot products take.
struct NarrowLeft {
  DType ofInt8 = DType::U8;
  DType ofBF16 = DType::F32;
};

/// Gives narrow operands to the products with weights: to all if the graph's precision allows it,
/// and otherwise to those whose operands were BF16 to begin with. The work on the weights does not
/// depend on `left`, so all instruction sets share its results.
Graph narrowProducts(const Graph& graph, const NarrowLeft& left);

/// Puts the operands of each contraction in the form that its schedule reads: contiguous rows on
/// the left, and panels on the right wherever they can be packed ahead of the call.
Graph packOperands(const Graph& graph);

/// The same for a GPU, whose schedules read plain matrices. A driver that runs on the CPU
/// `packsWeights` of matmuls too.
Graph arrangeOperands(const Graph& graph, bool packsWeights);

/// Copies an input that becomes another input's contents. Inputs are overwritten one after another,
/// so without the copy a swap would lose one of them.
Graph separateUpdates(const Graph& graph);

/// Passes drop the dead nodes of their input, but may leave some of their own.
Graph removeDeadNodes(const Graph& graph);

using Observer = std::function<void(std::string_view pass, const Graph& after)>;

/// Runs every pass and verifies its result. What comes out is ready to be planned.
Graph runAll(Graph graph, const Observer& observe = {}, const NarrowLeft& left = {});
Graph runAllForGpu(Graph graph, const Observer& observe, bool packsWeights);

}  // namespace ferrule::passes

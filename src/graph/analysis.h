// Facts about nodes that both the passes and the planner need.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace ferrule {

/// When a node's value becomes known. Later values of the enum are later.
enum class Known : uint8_t { AtCompile, WithWeights, AtCall };

/// By node id.
std::vector<Known> whenKnown(const Graph& graph);

/// By node id, a hash of everything that the node's value depends on. Weights count by name, so
/// equal fingerprints in two graphs mean equal values.
std::vector<std::string> fingerprints(const Graph& graph);

/// False only if the value is certainly the same all along the axis.
bool variesAlong(Value value, int axis);

/// The elements of an Index or an I64 Constant, in the node's axis variables.
std::optional<Expr> asIndex(Value value);

/// Whether the node is a product, dense or sparse, whose kernel takes an epilogue.
bool isContraction(Value value);

/// Whether the node walks the arrays of a sparse tensor.
bool isSparse(Value value);

/// Whether the node is needed even though nothing uses it.
bool isEffect(Value value);

/// The expressions in the node's primitive, such as those of a View or an Index.
std::vector<Expr> positionExprs(Value value);

/// The ids of the symbols in the expression that are set during the call.
std::vector<int> measuredSymbols(const Signature& signature, const Expr& expr);

/// By node id, the id of the Begin whose region holds the node, or -1. An End is in its region.
std::vector<int> regions(const Graph& graph);

}  // namespace ferrule

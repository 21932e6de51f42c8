#include <algorithm>

#include "graph/analysis.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace ferrule::passes {
namespace {

Value narrow(GraphBuilder& builder, const Node& node, const std::vector<Value>& operands) {
  if (!node.is<prim::Map, prim::Check, prim::Gather>()) return nullptr;
  // A gather's source has sizes of its own.
  const int first = node.is<prim::Gather>() ? 1 : 0;
  TensorType type = node.type;
  for (int axis = 0; axis < node.rank(); ++axis) {
    const auto varies = [&](Value operand) { return variesAlong(operand, axis); };
    const bool repeats = std::none_of(operands.begin() + first, operands.end(), varies);
    if (repeats && provablyLessEqual(1, node.size(axis))) type.sizes[axis] = 1;
  }
  if (type == node.type) return nullptr;
  std::vector<Value> narrowed = operands;
  for (size_t i = first; i < operands.size(); ++i) {
    narrowed[i] = builder.view(operands[i], type.sizes, axisVariables(type.sizes));
  }
  return builder.broadcast(builder.add(node.primitive, narrowed, type), node.sizes());
}

}  // namespace

Graph narrowBroadcasts(const Graph& graph) { return rewrite(graph, narrow); }

}  // namespace ferrule::passes

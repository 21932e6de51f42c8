// Graphs are never edited: a pass builds a new one from the old, node by node.
#pragma once

#include <functional>
#include <vector>

#include "graph/builder.h"

namespace ferrule::passes {

/// Builds the replacement of an old node from its new operands, or returns null to keep the node.
using Rule =
    std::function<Value(GraphBuilder& builder, const Node& old, const std::vector<Value>&)>;

/// Applies the rule to every node that a result depends on, and drops the others.
Graph rewrite(const Graph& graph, const Rule& rule);

}  // namespace ferrule::passes

// The meaning of the primitives, in plain loops over doubles. Symbols are at their hints.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace ferrule::test {

/// A tensor's elements in row-major order.
using Elements = std::vector<double>;

std::vector<int64_t> hints(const Shape& sizes);

/// The outputs, for a graph that no pass has touched.
std::vector<Elements> interpret(const Graph& graph, const std::vector<Elements>& inputs);

}  // namespace ferrule::test

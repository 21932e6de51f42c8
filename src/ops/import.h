// Graph text to primitives. Every refusal happens here.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace ferrule {

/// Throws InvalidInput if the text is malformed, and Unsupported with one line per operator that
/// cannot be compiled: "operator<TAB>source<TAB>reason".
/// Without `hasFloat64`, running totals and ranges of F32 stay in F32, as eager's do on a GPU.
Graph importGraph(std::string_view text, bool hasFloat64 = true);

/// The operator table's names, such as "aten.add.Tensor". Capture decomposes all others.
std::vector<std::string> supportedOperators();

}  // namespace ferrule

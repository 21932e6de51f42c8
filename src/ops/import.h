// Graph text to primitives. Every refusal happens here.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace ferrule {

/// Throws InvalidInput if the text is malformed, and Unsupported with one line per operator that
/// cannot be compiled: "operator<TAB>source<TAB>reason".
Graph importGraph(std::string_view text);

/// The operator table's names, such as "aten.add.Tensor". Capture decomposes all others.
std::vector<std::string> supportedOperators();

}  // namespace ferrule

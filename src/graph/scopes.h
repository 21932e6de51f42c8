// A value or a measured symbol exists from its definition to the end of its region. Buffers are
// sized by symbols, so a use outside that span could reach past one.
#pragma once

#include <optional>
#include <string>

#include "graph/graph.h"

namespace ferrule {

/// The first use of something that does not exist there, or the first unbalanced region.
std::optional<std::string> findScopeProblem(const Graph& graph);

}  // namespace ferrule

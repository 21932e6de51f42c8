// States a walk as a sum over sparse tensors, which is what MLIR's Sparsifier takes.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace ferrule::codegen {

/// A module whose last function takes the tensors and a scalar, to which it adds
/// `visit(loops..., a & b & ...)` at each point, or `a | b | ...` if it `unites`. All sizes are
/// dynamic. The elements are the only values of type i64.
std::string toLinalg(const std::vector<Layout>& layouts, bool unites);

}  // namespace ferrule::codegen

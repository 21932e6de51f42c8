#include "passes/shared_matrix.h"

#include "graph/analysis.h"

namespace ferrule::passes {

Value sharedMatrix(GraphBuilder& builder, Value batch) {
  for (int axis = 0; axis < batch->rank() - 2; ++axis) {
    if (batch->size(axis) != 1 && variesAlong(batch, axis)) return nullptr;
  }
  const Shape sizes = {batch->size(-2), batch->size(-1)};
  std::vector<Expr> index = axisVariables(sizes);
  index.insert(index.begin(), batch->rank() - 2, 0);
  return builder.view(batch, sizes, index);
}

}  // namespace ferrule::passes

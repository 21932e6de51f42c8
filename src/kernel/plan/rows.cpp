#include "kernel/plan/rows.h"

#include <algorithm>

namespace ferrule::kernel {
namespace {

std::vector<int> memoryOrder(const Stage& stage) {
  return orderByStep(axisVariables(stage.value->sizes()), stage.destination.offset);
}

}  // namespace

Shape rowCounts(const Stage& stage) {
  Shape counts = {1};
  for (const int axis : memoryOrder(stage)) {
    const Expr& size = stage.value->size(axis);
    if (size != 1) counts.insert(counts.begin(), counts.front() * size);
  }
  return counts;
}

std::optional<Row> rowOf(const Stage& stage, const Expr& row, const Expr& rows, Variables& names) {
  const std::vector<int> order = memoryOrder(stage);
  Shape outer;
  Shape inner;
  for (const int axis : order) {
    (product(outer) == rows ? inner : outer).push_back(stage.value->size(axis));
  }
  if (product(outer) != rows) return std::nullopt;
  Row result{names.fresh(inner), std::vector<Expr>(order.size()), product(inner)};
  std::vector<Expr> nested = unflatten(row, outer);
  nested.insert(nested.end(), result.variables.begin(), result.variables.end());
  for (size_t i = 0; i < order.size(); ++i) result.index[order[i]] = nested[i];
  const Expr dense = row * result.size + dot(result.variables, denseStrides(inner));
  return stage.destination.at(result.index) == dense ? std::optional(result) : std::nullopt;
}

}  // namespace ferrule::kernel

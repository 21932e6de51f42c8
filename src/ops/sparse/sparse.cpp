#include "ops/sparse/sparse.h"

#include <algorithm>

#include "graph/malformed.h"

namespace ferrule::ops {
namespace {

void requireAll(const Tensor& condition, std::string message) {
  condition.builder().require(condition.reduce(ScalarOp::Min, {0}).value(), std::move(message));
}

/// Each element but the last, and each but the first.
std::pair<Tensor, Tensor> neighbours(const Tensor& x) {
  const Expr pairs = max(x.size(0) - 1, 0);
  return {x.slice(0, 0, pairs), x.slice(0, 1, pairs)};
}

void validatePositions(const Sparse& x) {
  const Tensor positions = x.positions.cast(DType::I64);
  const auto [begins, ends] = neighbours(x.positions);
  const Tensor spans = equal(positions.view({}, {0}), 0) &
                       equal(positions.view({}, {x.rows()}), positions.index(x.count(), {}));
  const Tensor rises = lessEqual(begins, ends).reduce(ScalarOp::Min, {0});
  x.values.builder().require((spans & rises).value(), badPositions(x.name()));
}

}  // namespace

Shape Sparse::levelExtents() const {
  Shape extents;
  for (const int axis : format.order) extents.push_back(grid.at(axis));
  return extents;
}

const Tensor& Sparse::coordinate(int axis) const {
  const auto level = std::ranges::find(format.order, axis) - format.order.begin();
  return coordinates.at(level - format.denseLevels);
}

Measurer anyCount(const Expr& hint) {
  return
      [hint](const Tensor& count) { return count.builder().measure(count.value(), hint.hint()); };
}

Sparse listOf(const Shape& grid, const std::vector<Tensor>& coordinates, const Tensor& values) {
  const Tensor positions = values.index(Expr::variable(0, 2) * values.size(0), {2});
  const Format format{axisRange(0, static_cast<int>(grid.size()))};
  return {format, grid, positions, coordinates, values, /*sorted=*/false, /*distinct=*/false};
}

Tensor linearIndex(const Tensor& like, const std::vector<Tensor>& coordinates,
                   const Shape& extents) {
  if (coordinates.empty()) return like.index(0, {like.size(0)});
  Tensor index = coordinates.front().cast(DType::I64);
  for (size_t axis = 1; axis < coordinates.size(); ++axis) {
    index = index * like.index(extents.at(axis), {}) + coordinates[axis].cast(DType::I64);
  }
  return index;
}

Tensor withCount(const Tensor& x, const Expr& count) {
  if (x.size(0) == count) return x;
  Shape sizes = x.sizes();
  sizes.front() = count;
  if (x.isEmpty()) return x.full(0.0, sizes);
  return x.with(x.builder().add(prim::View{axisVariables(sizes)}, {x.value()}, {x.dtype(), sizes}));
}

void validate(const Sparse& x) {
  if (!x.origin) return;
  if (x.format.denseLevels > 0) validatePositions(x);
  const Shape extents = x.levelExtents();
  std::optional<Tensor> inRange;
  for (size_t i = 0; i < x.coordinates.size(); ++i) {
    const Tensor coordinate = x.coordinates[i].cast(DType::I64);
    const Tensor extent = coordinate.index(extents[x.format.denseLevels + i], {});
    const Tensor fits = lessEqual(0, coordinate) & less(coordinate, extent);
    inRange = inRange ? *inRange & fits : fits;
  }
  if (inRange) requireAll(*inRange, badCoordinate(x.name()));
  if (x.format.denseLevels > 0 || !x.sorted) return;
  // Each side is computed on its own, so that neither is stored.
  std::vector<Tensor> earlier;
  std::vector<Tensor> later;
  for (const Tensor& coordinate : x.coordinates) {
    const auto [first, second] = neighbours(coordinate);
    earlier.push_back(first);
    later.push_back(second);
  }
  requireAll(less(linearIndex(x.values, earlier, extents), linearIndex(x.values, later, extents)),
             badOrder(x.name()));
}

}  // namespace ferrule::ops

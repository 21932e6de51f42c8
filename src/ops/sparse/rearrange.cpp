#include "ops/sparse/rearrange.h"

#include "graph/malformed.h"
#include "ops/lower/positions.h"
#include "ops/lower/selection.h"
#include "ops/lower/sorting.h"
#include "ops/sparse/walk.h"

namespace ferrule::ops {
namespace {

constexpr int kBlockAxes = 2;

Shape denseSizes(const Sparse& x) {
  return {x.values.sizes().begin() + 1 + std::ssize(x.format.block), x.values.sizes().end()};
}

Shape joined(Shape first, const Shape& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

Tensor keysOf(const Sparse& list) {
  return linearIndex(list.values, list.coordinates, list.levelExtents());
}

/// Sorts a list by these axes, and each of `companions` with it.
Sparse sortedBy(Sparse list, const std::vector<int>& order, std::vector<Tensor>* companions) {
  if (list.sorted && list.format.order == order) return list;
  std::vector<Tensor> coordinates;
  coordinates.reserve(order.size());
  for (const int axis : order) coordinates.push_back(list.coordinate(axis));
  list.coordinates = std::move(coordinates);
  list.format.order = order;
  const Tensor places = sortedOrder(keysOf(list), 0, /*descending=*/false);
  for (Tensor& coordinate : list.coordinates) coordinate = take(coordinate, 0, places);
  if (companions != nullptr) {
    for (Tensor& companion : *companions) companion = take(companion, 0, places);
  }
  list.values = take(list.values, 0, places);
  list.sorted = true;
  return list;
}

/// Gives a sorted list's first levels positions in place of coordinates.
Sparse compressed(Sparse list, int denseLevels) {
  if (denseLevels == 0) return list;
  const auto inner = list.coordinates.begin() + denseLevels;
  Shape extents = list.levelExtents();
  extents.resize(denseLevels);
  const Tensor rows = linearIndex(list.values, {list.coordinates.begin(), inner}, extents);
  const Tensor none = rows.full(0, {product(extents) + 1});
  list.positions = write(none, locateSlices(none, 0, rows + 1), none.full(1, {}), ScalarOp::Add)
                       .scan(ScalarOp::Add, 0);
  list.coordinates.erase(list.coordinates.begin(), inner);
  list.format.denseLevels = denseLevels;
  return list;
}

/// Folds each run of equal coordinates of a sorted list into one entry. If `within` says where in a
/// block each entry lies, that entry is a block.
Sparse merged(Sparse list, const std::vector<Tensor>& within, const Shape& block,
              const Measurer& measure, ScalarOp op) {
  const Tensor starts = startsOfRuns(keysOf(list)).cast(DType::I64);
  const Expr count = measure(starts.reduce(ScalarOp::Add, {0}));
  const Tensor runs = starts.scan(ScalarOp::Add, 0) - 1;
  const Tensor room = runs.with(runs.builder().undefined(DType::I64, {count}));
  for (Tensor& coordinate : list.coordinates) {
    coordinate = write(room, locateSlices(room, 0, runs), coordinate, std::nullopt);
  }
  const DType dtype = list.values.dtype();
  const Tensor values = list.values.widen();
  const Scalar start = within.empty() ? identity(onDType(op, dtype), values.dtype()) : Scalar(0.0);
  Shape sizes = values.sizes();
  sizes.front() = count;
  std::vector<std::optional<Tensor>> places = {runs};
  if (!within.empty()) {
    sizes.insert(sizes.begin() + 1, block.begin(), block.end());
    places.insert(places.end(), within.begin(), within.end());
    list.format.block = block;
  }
  const Tensor base = values.full(start, sizes);
  list.values = write(base, locate(base, places), values, op).cast(dtype);
  list.positions = listOf({}, {}, list.values).positions;
  list.distinct = true;
  return list;
}

/// Makes an unblocked list's coordinates count blocks, and returns the places within them.
std::vector<Tensor> cutIntoBlocks(Sparse& list, const Shape& block) {
  std::vector<Tensor> byAxis;
  std::vector<Tensor> within;
  const int first = list.format.rank() - kBlockAxes;
  for (int axis = 0; axis < list.format.rank(); ++axis) {
    byAxis.push_back(list.coordinate(axis));
    if (axis < first) continue;
    const Tensor length = list.values.index(block[axis - first], {});
    within.push_back(map(ScalarOp::Rem, {byAxis.back(), length}));
    byAxis.back() = byAxis.back() / length;
    list.grid[axis] = floorDiv(list.grid[axis], block[axis - first]);
  }
  list = listOf(list.grid, byAxis, list.values);
  return within;
}

}  // namespace

Tensor startsOfRuns(const Tensor& keys) {
  const Tensor before = keys.view(keys.sizes(), {max(Expr::variable(0, keys.size(0)) - 1, 0)});
  return equal(keys.positions(0), 0) | notEqual(keys, before);
}

Sparse listed(const Sparse& x) {
  validate(x);
  Sparse list = x;
  for (Tensor& coordinate : list.coordinates) coordinate = coordinate.cast(DType::I64);
  list.origin.reset();
  if (x.format.denseLevels == 0) return list;
  const Visits visits = coiterate(x.values.builder(), {walked(x, axisRange(0, x.format.rank()))},
                                  x.levelExtents(), /*unites=*/false);
  for (int level = x.format.denseLevels - 1; level >= 0; --level) {
    list.coordinates.insert(list.coordinates.begin(), x.values.with(visits.coordinates[level]));
  }
  list.format.denseLevels = 0;
  list.positions = listOf({}, {}, x.values).positions;
  // Torch's own products leave rows unsorted, and only `ordered` looks for repeats.
  if (x.origin) list.sorted = list.distinct = false;
  return list;
}

Sparse unblocked(const Sparse& x) {
  Sparse list = listed(x);
  if (x.format.block.empty()) return list;
  const Shape elements = joined({x.count()}, x.format.block);
  const int first = x.format.rank() - kBlockAxes;
  Shape grid = x.grid;
  std::vector<Tensor> coordinates;
  for (int axis = 0; axis < x.format.rank(); ++axis) {
    Tensor coordinate = list.coordinate(axis).view(elements, {Expr::variable(0, x.count())});
    if (axis >= first) {
      const Expr& length = x.format.block[axis - first];
      coordinate =
          coordinate * coordinate.index(length, {}) + coordinate.positions(1 + axis - first);
      grid[axis] = grid[axis] * length;
    }
    coordinates.push_back(coordinate.flatten());
  }
  Sparse result =
      listOf(grid, coordinates, x.values.reshape(joined({product(elements)}, denseSizes(x))));
  result.distinct = list.distinct;
  return result;
}

Sparse grouped(const Sparse& x, const Format& format) {
  return compressed(sortedBy(listed(x), format.order, nullptr), format.denseLevels);
}

Sparse ordered(const Sparse& x, const Format& format, const Measurer& measure, ScalarOp op) {
  const bool claimed = x.origin && x.format.denseLevels > 0;
  if (x.format == format && x.sorted && x.distinct && !claimed) {
    validate(x);
    Sparse same = x;
    same.origin.reset();
    return same;
  }
  const bool sameBlocks = x.format.block == format.block;
  Sparse list = sameBlocks ? listed(x) : unblocked(x);
  std::vector<Tensor> within;
  if (!sameBlocks && !format.block.empty()) within = cutIntoBlocks(list, format.block);
  list = sortedBy(list, format.order, &within);
  if (claimed && within.empty()) {
    const Tensor distinct = startsOfRuns(keysOf(list)).reduce(ScalarOp::Min, {0});
    distinct.builder().require(distinct.value(), malformed(x.name(), "an index is repeated"));
    list.distinct = true;
  }
  if (!list.distinct) list = merged(list, within, format.block, measure, op);
  if (!claimed || x.format != format) return compressed(list, format.denseLevels);
  // Entries have moved only within their rows, so the positions still hold.
  return {format, x.grid, x.positions.cast(DType::I64), {list.coordinates.back()}, list.values};
}

Sparse sparsified(const Tensor& dense, const Format& format, const Measurer& measure) {
  const int rank = format.rank();
  const int first = rank - static_cast<int>(format.block.size());
  Shape grid(dense.sizes().begin(), dense.sizes().begin() + rank);
  for (int axis = first; axis < rank; ++axis) {
    grid[axis] = floorDiv(grid[axis], format.block[axis - first]);
  }
  Shape extents;
  for (const int axis : format.order) extents.push_back(grid[axis]);
  const Shape sizes =
      joined(joined(extents, format.block), {dense.sizes().begin() + rank, dense.sizes().end()});
  const std::vector<Expr> at = axisVariables(sizes);
  std::vector<Expr> index(rank);
  for (int level = 0; level < rank; ++level) {
    const int axis = format.order[level];
    index[axis] =
        axis < first ? at[level] : at[level] * format.block[axis - first] + at[rank + axis - first];
  }
  index.insert(index.end(), at.begin() + rank + std::ssize(format.block), at.end());
  const Tensor cells = dense.view(sizes, index);
  const Tensor kept =
      cells.cast(DType::Bool).reduce(ScalarOp::Max, axisRange(rank, cells.rank())).flatten();
  const Expr count = measure(kept.cast(DType::I64).reduce(ScalarOp::Add, {0}));
  Tensor rest = placesOfTrue(kept, count);
  std::vector<Tensor> coordinates(rank, rest);
  for (int level = rank - 1; level > 0; --level) {
    const Tensor extent = rest.index(max(extents[level], 1), {});
    coordinates[level] = map(ScalarOp::Rem, {rest, extent});
    rest = rest / extent;
  }
  coordinates.front() = rest;
  Sparse list = listOf(grid, coordinates,
                       read(cells, locate(cells, {coordinates.begin(), coordinates.end()})));
  list.format = {format.order, 0, format.block};
  list.sorted = list.distinct = true;
  return compressed(list, format.denseLevels);
}

}  // namespace ferrule::ops

#include "ops/sparse/declared.h"

#include <algorithm>
#include <limits>

#include "graph/malformed.h"
#include "ops/sparse/rearrange.h"

namespace ferrule::ops {
namespace {

int batchAxes(const Format& format) { return std::max(format.denseLevels - 1, 0); }

Expr batchCount(const Sparse& x) {
  return product({x.grid.begin(), x.grid.begin() + batchAxes(x.format)});
}

/// The levels of torch's layout with this format, which has `rank` axes in all.
std::vector<Layout::Level> levelsOf(const Format& format, int rank) {
  using enum Layout::Format;
  const int firstBlocked = format.rank() - static_cast<int>(format.block.size());
  std::vector<Layout::Level> levels;
  for (const int axis : format.order) {
    const auto level = std::ssize(levels) - format.denseLevels;
    levels.push_back({level < 0 ? Dense : (level == 0 ? Compressed : Singleton), axis,
                      axis < firstBlocked ? 1 : format.block[axis - firstBlocked].offset()});
  }
  for (int axis = firstBlocked; axis < rank; ++axis) levels.push_back({Dense, axis});
  return levels;
}

/// The positions of a batch, each of whose matrices counts from 0, as one rising list.
Tensor throughBatch(const Tensor& given, const Expr& each,
                    const std::optional<std::string>& origin) {
  const Expr rows = given.size(-1) - 1;
  const Expr batch = product({given.sizes().begin(), given.sizes().end() - 1});
  const Tensor table = given.reshape({batch, rows + 1}).cast(DType::I64);
  if (origin) {
    const Tensor spans =
        equal(table.slice(1, 0, 1), 0) & equal(table.slice(1, rows, 1), table.index(each, {}));
    given.builder().require(spans.reduce(ScalarOp::Min, {0, 1}).value(), badPositions(*origin));
  }
  const Shape sizes = {batch * rows + 1};
  if (sizes.front() == 1) return table.index(0, sizes);
  const Expr at = Expr::variable(0, sizes.front());
  const Expr matrix = min(floorDiv(at, rows), batch - 1);
  return table.view(sizes, {matrix, at - matrix * rows}) + table.index(matrix * each, sizes);
}

void requireEvenBatch(Call& call, const Sparse& x, const Expr& each) {
  const Shape sizes = {batchCount(x) + 1};
  const Expr matrix = Expr::variable(0, sizes.front());
  const Expr rows = x.levelExtents().at(x.format.denseLevels - 1);
  const Tensor starts = x.positions.view(sizes, {matrix * rows}).cast(DType::I64);
  call.assertAtRunTime(equal(starts, starts.index(matrix * each, sizes)).reduce(ScalarOp::Min, {0}),
                       "the matrices of a batch differ in their number of entries (use COO)");
}

Tensor asIndices(Call& call, const Tensor& indices, const Expr& largest, size_t result) {
  const DType dtype = call.dtype(result);
  call.require(dtype == DType::I32 || dtype == DType::I64, "indices are i32 or i64");
  if (dtype == DType::I32 && indices.dtype() != dtype) {
    const Tensor limit = indices.index(std::numeric_limits<int32_t>::max(), {});
    call.assertAtRunTime(lessEqual(indices.index(largest, {}), limit), "32-bit indices overflow");
  }
  return indices.cast(dtype).reshape(call.sizes(result));
}

}  // namespace

const Sparse* SparseTensors::find(TensorId id) const {
  const auto found = tensors_.find(id.position);
  return found == tensors_.end() ? nullptr : &found->second;
}

SparseTensors::Pattern SparseTensors::patternOf(const Sparse& tensor) {
  return {tensor.positions.value(), tensor.coordinates.front().value()};
}

void SparseTensors::mustValidate(const Sparse& tensor) {
  if (tensor.values.builder().inRegion()) return validate(tensor);
  pending_.push_back(tensor);
}

void SparseTensors::validatedByKernel(const Sparse& tensor) {
  // A kernel in a branch or a loop may never run.
  if (!tensor.values.builder().inRegion()) validated_.insert(patternOf(tensor));
}

void SparseTensors::finish() const {
  for (const Sparse& tensor : pending_) {
    if (!validated_.contains(patternOf(tensor))) validate(tensor);
  }
}

const Sparse& sparseArgument(Call& call, Call::Name name) {
  const std::vector<TensorId> ids = call.ids(name);
  const Sparse* tensor = ids.size() == 1 ? call.sparse().find(ids.front()) : nullptr;
  if (tensor == nullptr) refuse("argument ", name, " must be a sparse tensor");
  return *tensor;
}

Format declaredFormat(const Call& call, size_t result) {
  const std::vector<Layout::Level>& levels = call.result(result).layout.levels;
  const auto isDense = [](const Layout::Level& level) {
    return level.format == Layout::Format::Dense;
  };
  const auto compressed = std::ranges::find_if_not(levels, isDense);
  const auto inner = std::find_if(compressed, levels.end(), isDense);
  call.require(compressed != levels.end(), "the result must be sparse");
  Format format{{}, static_cast<int>(compressed - levels.begin())};
  for (auto level = levels.begin(); level != inner; ++level) format.order.push_back(level->axis);
  const int rank = static_cast<int>(call.sizes(result).size());
  std::vector<int> expected = axisRange(0, format.rank());
  if (format.denseLevels > 0) {
    if (compressed->axis < (compressed - 1)->axis) std::swap(expected.back(), expected.end()[-2]);
    if (std::ssize(levels) > rank) {
      format.block = {(compressed - 1)->block, compressed->block};
      if (!std::ranges::is_sorted(expected)) std::ranges::reverse(format.block);
    }
  }
  const bool isTorchs = format.order == expected && format.rank() <= rank &&
                        (format.denseLevels == 0 || format.denseLevels == format.rank() - 1) &&
                        (format.denseLevels == 0 || call.result(result).layout.ordered) &&
                        levels == levelsOf(format, rank);
  if (!isTorchs) refuse("the layout ", call.result(result).layout, " is none of torch's");
  return format;
}

Measurer declaredCount(Call& call) {
  if (batchAxes(declaredFormat(call)) > 0) return anyCount(call.result(0).entries);
  return [&call](const Tensor& count) {
    call.measure(count, call.result(0).entries);
    return call.result(0).entries;
  };
}

void defineSparse(Call& call, size_t result, const Sparse& given, ScalarOp op) {
  const Format format = declaredFormat(call, result);
  const bool isOrdered = call.result(result).layout.ordered;
  call.require(format.rank() == given.format.rank(), "the number of dense axes cannot change");
  Sparse x = isOrdered || op != ScalarOp::Add ? ordered(given, format, declaredCount(call), op)
                                              : unblocked(given);
  if (x.format.order != format.order) {
    std::vector<Tensor> byAxis;
    byAxis.reserve(format.order.size());
    for (const int axis : format.order) byAxis.push_back(x.coordinate(axis));
    x = listOf(x.grid, byAxis, x.values);
  }
  const Expr& each = call.result(result).entries;
  const Expr count = each * batchCount(x);
  if (x.count() != count || call.builder().isUnmeasured(each)) {
    call.measure(x.values.index(floorDiv(x.count(), max(batchCount(x), 1)), {}), each);
  }
  if (batchAxes(format) > 0) requireEvenBatch(call, x, each);
  for (Tensor& coordinate : x.coordinates) coordinate = withCount(coordinate, count);
  x.values = withCount(x.values, count).cast(call.dtype(result));
  call.sparse().define(call.resultId(result), x);
}

Sparse fromArrays(Call& call, const std::vector<Tensor>& arrays) {
  const Format format = declaredFormat(call);
  const Shape& sizes = call.sizes();
  const Expr& each = call.result(0).entries;
  const bool isList = format.denseLevels == 0;
  call.require(arrays.size() == (isList ? 2 : 3), "wrong number of arrays");
  const auto origin = call.has("origin") ? std::optional(call.text("origin")) : std::nullopt;

  Shape grid(sizes.begin(), sizes.begin() + format.rank());
  for (size_t i = 0; i < format.block.size(); ++i) {
    Expr& extent = grid[grid.size() - format.block.size() + i];
    extent = floorDiv(extent, format.block[i]);
  }
  const Shape batch(sizes.begin(), sizes.begin() + batchAxes(format));
  // Broadcasting to the sizes that the type implies checks those that are spelled differently.
  const auto shaped = [&](size_t position, Shape own, const Shape& rest) {
    const Tensor& array = arrays[position];
    own.insert(own.end(), rest.begin(), rest.end());
    call.require(std::ranges::equal(array.sizes(), own, mayEqual), "an array has the wrong sizes");
    const bool holdsIndices = position + 1 < arrays.size();
    call.require(holdsIndices ? array.dtype() == DType::I32 || array.dtype() == DType::I64
                              : array.dtype() == call.dtype(),
                 "an array has the wrong dtype");
    for (int axis = 0; axis < array.rank(); ++axis) {
      const Expr excess = array.size(axis) - own[axis];
      call.builder().assume(min(excess, -excess), call.failure("mismatch of the arrays' sizes"));
    }
    return array.broadcast(own);
  };
  Shape inner = format.block;
  inner.insert(inner.begin(), each);
  inner.insert(inner.end(), sizes.begin() + format.rank(), sizes.end());
  Tensor values = shaped(arrays.size() - 1, batch, inner);
  inner.front() = each * product(batch);
  Sparse x = listOf(grid, {}, values.reshape(inner));
  x.format = format;
  x.sorted = x.distinct = call.result(0).layout.ordered;
  x.origin = origin;
  if (isList) {
    const Tensor table = shaped(0, {format.rank()}, {each});
    for (int axis = 0; axis < format.rank(); ++axis) {
      x.coordinates.push_back(table.view({each}, {axis, Expr::variable(0, each)}));
    }
    return x;
  }
  x.positions = shaped(0, batch, {x.levelExtents()[batch.size()] + 1});
  if (!batch.empty()) x.positions = throughBatch(x.positions, each, origin);
  x.coordinates = {shaped(1, batch, {each}).flatten()};
  return x;
}

std::vector<Tensor> toArrays(Call& call, const Sparse& x) {
  const Expr& lastExtent = x.grid.at(x.format.order.back());
  if (x.format.denseLevels == 0) {
    std::vector<Value> rows;
    rows.reserve(x.coordinates.size());
    for (const Tensor& coordinate : x.coordinates) {
      rows.push_back(coordinate.cast(DType::I64).unsqueeze(0).value());
    }
    Expr largest;
    for (const Expr& extent : x.grid) largest = max(largest, extent - 1);
    const Tensor table = x.values.with(call.builder().concatenate(rows, 0));
    return {asIndices(call, table, largest, 0), x.values};
  }
  Tensor positions = x.positions;
  if (batchAxes(x.format) > 0) {
    const Expr rows = x.levelExtents().at(x.format.denseLevels - 1);
    const Shape sizes = {batchCount(x), rows + 1};
    const std::vector<Expr> at = axisVariables(sizes);
    positions =
        positions.view(sizes, {at[0] * rows + at[1]}) - positions.view(sizes, {at[0] * rows});
  }
  return {asIndices(call, positions, call.sizes(1).back(), 0),
          asIndices(call, x.coordinates.front(), lastExtent - 1, 1),
          x.values.reshape(call.sizes(2))};
}

}  // namespace ferrule::ops

#include "ops/lower/positions.h"

#include <algorithm>

namespace ferrule::ops {
namespace {

/// Puts `index`, which is broadcast to `block`, at axis `first` of a tensor of `sizes`.
Tensor placed(const Tensor& index, const Shape& block, int first, const Shape& sizes) {
  const std::vector<Expr> at = axisVariables(sizes);
  return index.broadcast(block).view(sizes,
                                     {at.begin() + first, at.begin() + first + std::ssize(block)});
}

}  // namespace

Positions locate(const Tensor& x, std::vector<std::optional<Tensor>> indices) {
  indices.resize(x.rank());
  Shape block;
  Shape sizes;
  std::vector<int> indexed;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (const auto& index = indices[axis]) {
      block = broadcastSizes(block, index->sizes());
      indexed.push_back(axis);
    } else {
      sizes.push_back(x.size(axis));
    }
  }
  const bool adjacent = !indexed.empty() && indexed.back() - indexed.front() < std::ssize(indexed);
  const int first = adjacent ? indexed.front() : 0;
  sizes.insert(sizes.begin() + first, block.begin(), block.end());

  std::vector<Expr> others = axisVariables(sizes);
  others.erase(others.begin() + first, others.begin() + first + std::ssize(block));
  Positions positions{sizes, {}};
  auto next = others.begin();
  for (const auto& index : indices) {
    const Tensor axis = index ? placed(*index, block, first, sizes) : x.index(*next++, sizes);
    positions.axes.push_back(axis.value());
  }
  return positions;
}

Positions locateSlices(const Tensor& x, int axis, const Tensor& index) {
  std::vector<std::optional<Tensor>> indices(axis + 1);
  indices[axis] = index;
  return locate(x, std::move(indices));
}

Positions locateElements(const Tensor& x, int axis, const Tensor& index) {
  Positions positions{index.sizes(), {}};
  for (int other = 0; other < x.rank(); ++other) {
    positions.axes.push_back((other == axis ? index : index.positions(other)).value());
  }
  return positions;
}

Positions locateIndices(Call& call, const Tensor& x) {
  auto indices = call.optionalTensors("indices");
  if (std::ranges::any_of(indices, isMask)) {
    refuse("indexing with a mask gives sizes that depend on data; use torch.where or masked_fill");
  }
  call.require(std::ssize(indices) <= x.rank(), "too many indices");
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    auto& index = indices[axis];
    if (index) index = wrappedIndex(call, *index, x.size(axis));
  }
  return locate(x, std::move(indices));
}

Tensor wrappedIndex(Call& call, const Tensor& index, const Expr& size) {
  call.require(isInteger(index.dtype()), "indices must be integers");
  const Tensor given = index.cast(DType::I64);
  return checkedIndex(call, select(less(given, 0), given + index.index(size, {}), given), size);
}

Tensor checkedIndex(Call& call, const Tensor& index, const Expr& size) {
  call.require(isInteger(index.dtype()), "indices must be integers");
  if (size == 0 && !index.isEmpty()) refuse("index out of range: the axis is empty");
  const Tensor position = index.cast(DType::I64);
  return position.check(lessEqual(0, position) & less(position, index.index(size, {})),
                        call.failure("index out of range"));
}

bool isMask(const std::optional<Tensor>& index) {
  return index && (index->dtype() == DType::Bool || index->dtype() == DType::U8);
}

Tensor read(const Tensor& x, const Positions& positions) {
  return x.with(x.builder().gather(x.value(), positions.axes));
}

Tensor take(const Tensor& x, int axis, const Tensor& index) {
  return read(x, locateSlices(x, axis, index));
}

Tensor write(const Tensor& x, const Positions& positions, const Tensor& updates,
             std::optional<ScalarOp> combine) {
  const DType dtype = combine ? computeType(x.dtype()) : x.dtype();
  if (combine) combine = onDType(*combine, dtype);
  const Value values = updates.cast(dtype).broadcast(positions.sizes).value();
  const bool unique = product(positions.sizes) == 1;
  return x.with(
      x.builder().scatter(x.cast(dtype).value(), values, positions.axes, {combine, unique}));
}

}  // namespace ferrule::ops

#include "ops/lower/parts.h"

#include <algorithm>

namespace ferrule::ops {
namespace {

constexpr std::string_view kOutOfRange = "index out of range";

/// A position that counts from the end if it is negative.
Expr fromEitherEnd(const Expr& position, const Expr& size) {
  if (provablyLessEqual(0, position)) return position;
  if (provablyLessEqual(position, -1)) return position + size;
  return position + size * clamp(-position, 0, 1);
}

/// Python passes the extremes of int64 for "no limit"; this keeps arithmetic on them in range.
Expr moderate(const Expr& value) {
  constexpr int64_t kLimit = int64_t{1} << 56;
  const auto number = value.constant();
  return number ? std::clamp(*number, -kLimit, kLimit) : value;
}

/// An empty run may start anywhere.
void requireWithin(Call& call, const Expr& start, const Expr& extent, const Expr& size) {
  call.requireLessEqual(extent, max(size - start, 0), kOutOfRange);
}

}  // namespace

std::vector<Expr> locateSlice(Call& call, const Tensor& whole, const Shape& sizes) {
  call.require(std::ssize(sizes) == whole.rank() && whole.rank() > 0, "the ranks differ");
  call.ignore({"end"});  // the part's sizes say where it ends
  const int axis = call.axis("dim", whole.rank());
  const Expr start =
      call.has("start") ? max(fromEitherEnd(moderate(call.size("start")), whole.size(axis)), 0) : 0;
  const Expr step = moderate(call.size("step"));
  call.requireLessEqual(1, step, "step below 1");
  requireWithin(call, start, (sizes[axis] - 1) * step + 1, whole.size(axis));
  std::vector<Expr> index = axisVariables(sizes);
  index[axis] = start + index[axis] * step;
  return index;
}

std::vector<Expr> locateSelection(Call& call, const Tensor& whole, const Shape& sizes) {
  call.require(std::ssize(sizes) + 1 == whole.rank(), "the ranks differ");
  const int axis = call.axis("dim", whole.rank());
  const Expr position = fromEitherEnd(call.size("index"), whole.size(axis));
  call.requireLessEqual(0, position, kOutOfRange);
  call.requireLessEqual(position + 1, whole.size(axis), kOutOfRange);
  std::vector<Expr> index = axisVariables(sizes);
  index.insert(index.begin() + axis, position);
  return index;
}

std::vector<Expr> locateDiagonal(Call& call, const Tensor& whole, const Shape& sizes) {
  const int rows = call.axis("dim1", whole.rank());
  const int columns = call.axis("dim2", whole.rank());
  call.require(rows != columns && std::ssize(sizes) + 1 == whole.rank(), "the ranks differ");
  const Expr offset = call.size("offset");
  const std::vector<Expr> at = axisVariables(sizes);
  std::vector<Expr> index;
  auto next = at.begin();
  for (int axis = 0; axis < whole.rank(); ++axis) {
    if (axis != rows && axis != columns) {
      index.push_back(*next++);
      continue;
    }
    const Expr start = max(axis == rows ? -offset : offset, 0);
    requireWithin(call, start, sizes.back(), whole.size(axis));
    index.push_back(start + at.back());
  }
  return index;
}

Expr locateStrided(Call& call, const Tensor& whole, const Shape& sizes) {
  call.ignore({"size"});
  const Shape strides = call.sizeList("stride");
  call.require(strides.size() == sizes.size(), "the ranks differ");
  const Expr start = call.has("storage_offset") ? call.size("storage_offset") : 0;
  call.requireLessEqual(0, start, kOutOfRange);
  Expr last = start;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    call.requireLessEqual(0, strides[axis], "negative stride");
    last = last + (sizes[axis] - 1) * strides[axis];
  }
  if (provablyLessEqual(product(whole.sizes()), last) && product(sizes) != 0) {
    refuse("the view reaches outside its operand");
  }
  if (product(sizes) != 0) call.requireLessEqual(last + 1, product(whole.sizes()), kOutOfRange);
  return start + dot(axisVariables(sizes), strides);
}

}  // namespace ferrule::ops

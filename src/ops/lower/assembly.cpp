// Operators that put a tensor together from parts: concatenation, padding and writes to views.
#include <algorithm>
#include <map>

#include "ops/lower/parts.h"
#include "ops/lower/positions.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

Tensor concatenate(Call& call) {
  const int axis = call.axis("dim", call.rank());
  std::vector<Value> parts;
  for (const Tensor& part : call.tensors("tensors")) {
    // Torch also skips an empty vector among tensors of another rank.
    if (!part.isEmpty()) parts.push_back(part.cast(call.dtype()).value());
  }
  call.require(!parts.empty(), "there is nothing to concatenate");
  return {call.builder(), call.builder().concatenate(parts, axis)};
}

Tensor copy(Call& call) {
  call.ignore({"self", "non_blocking"});  // only the type of `self` matters
  return call.tensor("src", call.dtype()).trim(call.rank()).broadcast(call.sizes());
}

Lowering writePart(PartLocator locate) {
  return [locate](Call& call) {
    const Tensor whole = call.tensor("self");
    const Tensor part = call.tensor("src", whole.dtype());
    return whole.insert(part, locate(call, whole, part.sizes()));
  };
}

/// Whether, by increasing stride, each axis provably steps over all that the earlier ones reach.
bool isOverlapFree(const Shape& sizes, const Shape& strides) {
  std::multimap<int64_t, size_t> axesByStride;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] != 1) axesByStride.emplace(strides[axis].hint(), axis);
  }
  Expr reach = 0;
  for (const auto& [hint, axis] : axesByStride) {
    if (!provablyLessEqual(reach + 1, strides[axis])) return false;
    reach = reach + (sizes[axis] - 1) * strides[axis];
  }
  return true;
}

Tensor writeStrided(Call& call) {
  const Tensor whole = call.tensor("self");
  const Tensor part = call.tensor("src", whole.dtype());
  const Expr position = locateStrided(call, whole, part.sizes());
  if (!part.isEmpty() && !isOverlapFree(part.sizes(), call.sizeList("stride"))) {
    refuse("writing to a view that may overlap itself is not supported");
  }
  return whole.flatten().insert(part, {position}).reshape(whole.sizes());
}

/// The padding before each axis. Torch lists pairs from the last axis backwards.
Shape leadingPadding(Call& call, Call::Name name, int rank) {
  const Shape pairs = call.sizeList(name);
  call.require(
      pairs.size() % 2 == 0 && std::ssize(pairs) <= int64_t{2} * rank && rank == call.rank(),
      "the padding does not match the rank");
  Shape before(rank, 0);
  for (size_t pair = 0; pair < pairs.size() / 2; ++pair) before[rank - 1 - pair] = pairs[2 * pair];
  return before;
}

Tensor padWithConstant(Call& call) {
  Tensor x = call.tensor("self");
  Shape starts = leadingPadding(call, "pad", x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    // Negative padding crops.
    const Expr skipped = max(-starts[axis], 0);
    starts[axis] = max(starts[axis], 0);
    const Expr kept = min(x.size(axis) - skipped, call.sizes()[axis] - starts[axis]);
    x = x.slice(axis, skipped, max(kept, 0));
  }
  const Tensor background = call.tensor("value", x.dtype()).broadcast(call.sizes());

  std::vector<Expr> index = axisVariables(x.sizes());
  for (int axis = 0; axis < x.rank(); ++axis) index[axis] = index[axis] + starts[axis];
  return background.insert(x, index);
}

Expr replicate(const Expr& position, const Expr& last) { return clamp(position, 0, last); }

Expr reflect(const Expr& position, const Expr& last) {
  const Expr distance = max(position, -position);
  return max(min(distance, 2 * last - distance), 0);
}

using Fold = Expr (*)(const Expr& position, const Expr& last);

/// Where in a tensor of `sizes` each element of its padded form comes from.
std::vector<Expr> paddingSources(Call& call, Fold fold, const Shape& sizes, const Shape& padded) {
  call.require(sizes.size() == padded.size(), "the ranks differ");
  const Shape before = leadingPadding(call, "padding", static_cast<int>(sizes.size()));
  std::vector<Expr> index = axisVariables(padded);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (before[axis] == 0 && padded[axis] == sizes[axis]) continue;
    index[axis] = fold(index[axis] - before[axis], sizes[axis] - 1);
  }
  return index;
}

Lowering padFromInside(Fold fold) {
  return [fold](Call& call) {
    const Tensor x = call.tensor("self");
    call.requireElements(x, static_cast<int>(call.sizeList("padding").size()) / 2 + 1);
    return x.view(call.sizes(), paddingSources(call, fold, x.sizes(), call.sizes()));
  };
}

Lowering paddingGradient(Fold fold) {
  return [fold](Call& call) {
    call.ignore({"self"});  // only its sizes matter, and the result has them too
    const Tensor gradient = call.operand("grad_output");
    Positions positions{gradient.sizes(), {}};
    for (const Expr& source : paddingSources(call, fold, call.sizes(), gradient.sizes())) {
      positions.axes.push_back(gradient.index(source, gradient.sizes()).value());
    }
    return write(gradient.full(0.0, call.sizes()), positions, gradient, ScalarOp::Add);
  };
}

}  // namespace

void addAssembly(OperatorTable& table) {
  table.add("cat prims.cat", concatenate);
  table.add("copy", copy);
  table.add("slice_scatter", writePart(locateSlice));
  table.add("select_scatter", writePart(locateSelection));
  table.add("diagonal_scatter", writePart(locateDiagonal));
  table.add("as_strided_scatter", writeStrided);
  table.add("constant_pad_nd", padWithConstant);
  table.add("reflection_pad1d reflection_pad2d reflection_pad3d", padFromInside(reflect));
  table.add("replication_pad1d replication_pad2d replication_pad3d", padFromInside(replicate));
  for (const int n : {1, 2, 3}) {
    table.add(concat("replication_pad", n, "d_backward"), paddingGradient(replicate));
  }
}

}  // namespace ferrule::ops

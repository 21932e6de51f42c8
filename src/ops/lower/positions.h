// Where the elements of a selection lie in a tensor, shared by the operators that read and write.
#pragma once

#include <optional>
#include <vector>

#include "ops/call.h"

namespace ferrule::ops {

/// For each element of a selection, its position along every axis of the indexed tensor.
struct Positions {
  Shape sizes;
  std::vector<Value> axes;
};

/// NumPy's advanced indexing, with I64 indices or nothing for each leading axis of `x`. The
/// indices' common shape replaces their axes if those are adjacent, and comes first otherwise.
Positions locate(const Tensor& x, std::vector<std::optional<Tensor>> indices);
/// Whole slices of `x` along one axis.
Positions locateSlices(const Tensor& x, int axis, const Tensor& index);
/// Each element of `index`, which has the rank of `x`, moves along one axis only.
Positions locateElements(const Tensor& x, int axis, const Tensor& index);
/// The call's `indices`, which may count from the end, checked.
Positions locateIndices(Call& call, const Tensor& x);

/// The same as `checkedIndex`, but a negative index counts from the end.
Tensor wrappedIndex(Call& call, const Tensor& index, const Expr& size);
/// The index as I64. The call fails where it is negative or at least `size`.
Tensor checkedIndex(Call& call, const Tensor& index, const Expr& size);
bool isMask(const std::optional<Tensor>& index);

Tensor read(const Tensor& x, const Positions& positions);
/// The slices of `x` along one axis at these I64 positions, which are clamped.
Tensor take(const Tensor& x, int axis, const Tensor& index);
/// Later updates overwrite earlier ones, unless they are combined, which is done in F32 for the
/// half types.
Tensor write(const Tensor& x, const Positions& positions, const Tensor& updates,
             std::optional<ScalarOp> combine);

}  // namespace ferrule::ops

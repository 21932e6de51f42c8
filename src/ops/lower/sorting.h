// Putting an axis in order, and searching one that is.
#pragma once

#include "ops/call.h"

namespace ferrule::ops {

/// The positions that sort `axis`. Equal elements keep their order, and NaN is largest.
Tensor sortedOrder(const Tensor& x, int axis, bool descending);
/// `x` at the positions that `index`, of the same rank, gives along `axis`. They are clamped.
Tensor takeAlong(const Tensor& x, int axis, const Tensor& index);
/// Where each value would go in the last axis of `sequence`: before its equals, or after them if
/// `right`. It is eager's binary search, so the two agree on NaN and on unsorted input as well.
Tensor searchSorted(Call& call, const Tensor& sequence, const Tensor& values, bool right);

}  // namespace ferrule::ops

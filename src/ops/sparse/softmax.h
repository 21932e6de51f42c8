// The softmax over a sparse tensor's stored entries.
#pragma once

#include "ops/sparse/sparse.h"

namespace ferrule::ops {

/// Along an axis that has indices. The result is shaped like the values, and widened.
Tensor softmax(const Sparse& x, int axis, bool logarithm);

}  // namespace ferrule::ops

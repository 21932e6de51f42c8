// The elements of a dense expression at the entries of a sparse tensor, without computing the rest.
#pragma once

#include "ops/sparse/declared.h"

namespace ferrule::ops {

/// `dense` has the tensor's sizes, and the result those of its values.
Tensor sample(SparseTensors& known, const Sparse& x, const Tensor& dense);

}  // namespace ferrule::ops

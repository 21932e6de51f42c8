// What the lowerings whose sizes depend on data share.
#pragma once

#include "ops/tensor.h"

namespace ferrule::ops {

/// The positions of a Bool vector's true elements, of which there are `count`.
Tensor placesOfTrue(const Tensor& mask, const Expr& count);

}  // namespace ferrule::ops

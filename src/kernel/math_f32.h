// F32 elementary functions as polynomials. Each is right for NaN, the infinities, signed zero and
// subnormal numbers, and takes any number of lanes.
#pragma once

#include "kernel/builder.h"

namespace ferrule::kernel::f32 {

Reg exp(Builder& builder, Reg x);
/// See `kernel::expOfNonPositive`.
Reg expOfNonPositive(Builder& builder, Reg x);
Reg expm1(Builder& builder, Reg x);
Reg log(Builder& builder, Reg x);
Reg log1p(Builder& builder, Reg x);
Reg log2(Builder& builder, Reg x);
Reg tanh(Builder& builder, Reg x);
Reg erf(Builder& builder, Reg x);

/// `sin` and `cos` are accurate only up to this magnitude.
inline constexpr double kLargestAngle = 32768;
Reg sin(Builder& builder, Reg x);
Reg cos(Builder& builder, Reg x);

}  // namespace ferrule::kernel::f32

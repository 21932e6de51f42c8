// Elementary functions, written out in kernel IR so that they fuse and vectorise.
#pragma once

#include "kernel/builder.h"

namespace ferrule::kernel {

/// Applies any operation but Cast. The common F32 functions become polynomials; the rest call libm,
/// lane by lane, through `context`, which points to the kernel's `ferrule_kernel_context`.
/// On a GPU there is none, and they are the device's functions.
/// A lane's result does not depend on the number of lanes.
Reg applyMath(Builder& builder, Reg context, ScalarOp op, const Regs& operands);

/// `exp(x)` for `x <= 0`, -inf or NaN, as softmax needs it. Cheaper than Exp: results below the
/// smallest normal number are zero.
Reg expOfNonPositive(Builder& builder, Reg context, Reg x);

}  // namespace ferrule::kernel

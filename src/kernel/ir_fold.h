// The builder's simplifications of integer and Bool arithmetic. Floats are left as they are.
#pragma once

#include "kernel/builder.h"

namespace ferrule::kernel {

/// A simpler equal of `op(a, b)`, or none. The operands have one type.
Reg foldIntegers(Builder& builder, ScalarOp op, Reg a, Reg b);

}  // namespace ferrule::kernel

// The arithmetic of the sparse products. Their sums are short, so folding the lanes of each one
// alone would cost more than the sum; several are folded at once instead.
#pragma once

#include "kernel/schedules/entry_shares.h"

namespace ferrule::kernel {

/// The lanes of a vector of partial results.
int partialLanes(const Writer& writer, DType dtype);

Reg multiply(Builder& code, Reg a, Reg b);
/// `op(total, a * b)`
Reg accumulate(Builder& code, ScalarOp op, Reg total, Reg a, Reg b);

/// Folds a vector by halves until it has these lanes.
Reg foldTo(Builder& code, ScalarOp op, Reg vector, int lanes);
/// Lane i of the result folds the lanes of `vectors[i]`, in an order that does not depend on the
/// other vectors. Their number and their lanes are powers of two, the number not the greater.
Reg foldEach(Builder& code, ScalarOp op, Regs vectors);

/// Folds the vector that `partial` gives for each index in the range of the anchor's first axis,
/// and runs the epilogue on the results. The anchor's other axes have size 1.
void finishPartials(Writer& writer, ScalarOp op, Range range,
                    const std::function<Reg(Reg)>& partial);

}  // namespace ferrule::kernel

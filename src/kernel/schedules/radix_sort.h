// Sorts one long row of integers in a few passes over it. Sparse tensors are ordered this way.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {

/// Rows below this length are merged instead.
constexpr int64_t kLeastRadixSort = 256;

/// `lists` are two arrays of `length` I64s, of which the first holds 0, 1, 2, ... Returns the one
/// that then holds the positions of the keys in stable order.
Reg radixSort(Writer& writer, Reg keys, DType dtype, bool descending, const Regs& lists,
              Reg length);

}  // namespace ferrule::kernel

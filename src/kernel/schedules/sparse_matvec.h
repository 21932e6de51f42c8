// The schedule of a SparseMatmul whose H, M, K and N are all 1.
#pragma once

#include "kernel/schedules/entry_batches.h"

namespace ferrule::kernel {

void scheduleSparseMatvec(Writer& writer, const CompressedRows& matrix);

}  // namespace ferrule::kernel

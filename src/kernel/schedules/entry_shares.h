// Shares the rows of a compressed matrix among tasks, so that each gets about as many entries.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {

/// From `begin` up to `end`. Both are I64 scalars.
struct Range {
  Reg begin;
  Reg end;
};

/// An element of a vector of positions or coordinates, as I64. `index` must be in range.
Reg indexAt(Writer& writer, Value vector, Reg index);

/// Sets the number of tasks, at least 1, and returns the rows of the one that runs. Every row
/// belongs to exactly one task, whatever `positions` holds. `workPerEntry` counts operations.
Range shareRows(Writer& writer, Value positions, const Expr& entries, const Expr& workPerEntry);

}  // namespace ferrule::kernel

// A schedule writes the loops, tiles and tasks of one kind of kernel.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {

/// Picks the kernel's schedule, and adds the function that it writes to the library.
Launch schedule(const Environment& environment, const Kernel& kernel);

void scheduleLoops(Writer& writer);
void scheduleScatter(Writer& writer);
void scheduleScan(Writer& writer);
void scheduleSort(Writer& writer);
void scheduleSweep(Writer& writer);
void scheduleMatmul(Writer& writer);
void scheduleConvolution(Writer& writer);
void scheduleWinograd(Writer& writer);
void scheduleDepthwise(Writer& writer);
void scheduleAttention(Writer& writer);
void scheduleCoiteration(Writer& writer);
void scheduleSparseProduct(Writer& writer);
void scheduleOwners(Writer& writer);
void scheduleSparseMatmul(Writer& writer);
void scheduleSampledMatmul(Writer& writer);

/// Whether key `a` belongs strictly ahead of key `b` in a Sort.
Reg precedes(Builder& code, Reg a, Reg b, bool descending);

}  // namespace ferrule::kernel

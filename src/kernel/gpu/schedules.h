// The schedules that are made for GPUs.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel::gpu {

/// Returns false if the kernel has none. Each task of the CPU's schedule then becomes one thread.
bool schedule(Writer& writer);

void scheduleLoops(Writer& writer);
void scheduleScatter(Writer& writer);
void scheduleScan(Writer& writer);
void scheduleSort(Writer& writer);
void scheduleMatmul(Writer& writer);
void scheduleThinMatmul(Writer& writer);
void schedulePanelMatmul(Writer& writer);
void scheduleConvolution(Writer& writer);
void scheduleDepthwise(Writer& writer);
void scheduleAttention(Writer& writer);
void scheduleSparseMatmul(Writer& writer);

/// Gives each vector of an array of these sizes a thread, so that neighbours take neighbouring
/// elements of the last axis.
void forEachVector(Writer& writer, const Shape& sizes, int lanes,
                   const std::function<void(const std::vector<Expr>&)>& body);

/// Whether a stored matrix is contiguous along the axis before its last, and not along the last.
bool liesInColumns(const Plan& plan, Value matrix);

}  // namespace ferrule::kernel::gpu

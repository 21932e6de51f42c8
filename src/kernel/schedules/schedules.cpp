#include "kernel/schedules/schedules.h"

#include "graph/analysis.h"
#include "kernel/gpu/schedules.h"

namespace ferrule::kernel {

Launch schedule(const Environment& environment, const Kernel& kernel) {
  Writer writer(environment, kernel);
  const Value anchor = kernel.anchor;
  if (writer.gpu() != nullptr && gpu::schedule(writer)) return writer.finish();
  if (anchor == nullptr || isEffect(anchor)) {
    scheduleLoops(writer);
  } else if (const auto* conv = anchor->as<prim::Convolution>()) {
    if (anchor->operands.size() == 3 && writer.chooseWhether("winograd", true)) {
      scheduleWinograd(writer);
    } else {
      conv->depthwise ? scheduleDepthwise(writer) : scheduleConvolution(writer);
    }
  } else if (anchor->is<prim::Matmul>()) {
    scheduleMatmul(writer);
  } else if (anchor->is<prim::Attention>()) {
    scheduleAttention(writer);
  } else if (anchor->is<prim::Owners>()) {
    scheduleOwners(writer);
  } else if (anchor->is<prim::SparseMatmul>()) {
    scheduleSparseMatmul(writer);
  } else if (anchor->is<prim::SampledMatmul>()) {
    scheduleSampledMatmul(writer);
  } else if (anchor->is<prim::SparseProduct>()) {
    scheduleSparseProduct(writer);
  } else if (anchor->is<prim::Sort>()) {
    scheduleSort(writer);
  } else if (anchor->is<prim::Coiterate>()) {
    scheduleCoiteration(writer);
  } else if (anchor->is<prim::Sweep>()) {
    scheduleSweep(writer);
  } else {
    anchor->is<prim::Scan>() ? scheduleScan(writer) : scheduleScatter(writer);
  }
  return writer.finish();
}

}  // namespace ferrule::kernel

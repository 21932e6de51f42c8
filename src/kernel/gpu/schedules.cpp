#include "kernel/gpu/schedules.h"

#include "graph/analysis.h"

namespace ferrule::kernel::gpu {
namespace {

/// With so few rows, a tile would use each element of the right operand too seldom to pay.
constexpr int64_t kMostThinRows = 4;

}  // namespace

bool schedule(Writer& writer) {
  const Value anchor = writer.kernel.anchor;
  if (anchor == nullptr || isEffect(anchor)) {
    gpu::scheduleLoops(writer);
  } else if (const auto* conv = anchor->as<prim::Convolution>()) {
    conv->depthwise ? gpu::scheduleDepthwise(writer) : gpu::scheduleConvolution(writer);
  } else if (anchor->is<prim::Matmul>() && anchor->as<prim::Matmul>()->packed) {
    gpu::schedulePanelMatmul(writer);
  } else if (anchor->is<prim::Matmul>()) {
    const bool thin = anchor->size(-2).constant().value_or(INT64_MAX) <= kMostThinRows;
    thin ? gpu::scheduleThinMatmul(writer) : gpu::scheduleMatmul(writer);
  } else if (anchor->is<prim::Attention>()) {
    gpu::scheduleAttention(writer);
  } else if (anchor->is<prim::SparseMatmul>()) {
    gpu::scheduleSparseMatmul(writer);
  } else if (anchor->is<prim::Sort>()) {
    gpu::scheduleSort(writer);
  } else if (anchor->is<prim::Scan>()) {
    gpu::scheduleScan(writer);
  } else if (anchor->is<prim::Scatter>()) {
    gpu::scheduleScatter(writer);
  } else {
    return false;
  }
  return true;
}

void forEachVector(Writer& writer, const Shape& sizes, int lanes,
                   const std::function<void(const std::vector<Expr>&)>& body) {
  Shape vectors = sizes;
  if (lanes > 1) vectors.back() = ceilDiv(sizes.back(), lanes);
  std::vector<Expr> index = unflatten(writer.task(product(vectors)), vectors);
  for (size_t axis = 0; axis < index.size(); ++axis) {
    index[axis] = writer.let(index[axis], vectors[axis]);
  }
  if (lanes == 1) return body(index);
  const Reg first = writer.scalar(index.back() * lanes);
  writer.onLanes(first, sizes.back(), lanes, lanes, {}, [&](const Expr& position, const Regs&) {
    index.back() = position;
    body(index);
    return Regs{};
  });
}

bool liesInColumns(const Plan& plan, Value matrix) {
  const Expr& offset = plan.storageOf(matrix).offset;
  return offset.stride(matrix->rank() - 1) != Expr(1) &&
         offset.stride(matrix->rank() - 2) == Expr(1);
}

}  // namespace ferrule::kernel::gpu

// Direct convolution: a product whose rows are the output's pixels and whose segments are the taps,
// so the input is read in place.
#include "kernel/schedules/convolution.h"

#include "kernel/schedules/schedules.h"

namespace ferrule::kernel {

Product::Run window(Value node, std::vector<Expr> pixel, const std::vector<Expr>& tap,
                    const Expr& channel) {
  const auto& conv = *node->as<prim::Convolution>();
  Product::Run run{std::move(pixel)};
  for (int axis = 0; axis < std::ssize(tap); ++axis) {
    Expr& position = run.index[axis + 1];
    position = position * conv.stride[axis] + tap[axis] * conv.dilation[axis] - conv.padding[axis];
    run.inside.insert(run.inside.end(),
                      {position, node->operands[0]->size(axis + 1) - 1 - position});
  }
  run.index.push_back(channel);
  return run;
}

void scheduleConvolution(Writer& writer) {
  const Value node = writer.kernel.anchor;
  const auto& conv = *node->as<prim::Convolution>();
  const Shape pixels(node->sizes().begin(), node->sizes().end() - 1);
  const Shape taps(conv.taps.begin(), conv.taps.end());
  const Expr groups = node->operands[1]->size(0);
  Product problem;
  problem.batches = {groups};
  problem.rows = product(pixels);
  problem.columns = floorDiv(node->size(-1), groups);
  problem.segments = product(taps);
  const Expr channels = floorDiv(node->operands[0]->size(-1), groups);
  problem.depth = floorDiv(channels, wordElements(node->operands[1]->dtype()));
  problem.packed = problem.padded = true;
  problem.left = [&](const std::vector<Expr>& group, const Expr& row, const Expr& segment) {
    return window(node, unflatten(row, pixels), unflatten(segment, taps), group[0] * channels);
  };
  problem.result = [&](const std::vector<Expr>& group, const Expr& row, const Expr& column) {
    std::vector<Expr> index = unflatten(row, pixels);
    index.push_back(group[0] * problem.columns + column);
    return index;
  };
  scheduleProduct(writer, problem);
}

}  // namespace ferrule::kernel

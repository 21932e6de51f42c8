// Convolution as a tiled product whose rows are the output's pixels. Each tap of the window is
// copied straight to local memory, so there is no im2col buffer.
#include "kernel/schedules/convolution.h"

#include "kernel/gpu/schedules.h"
#include "kernel/gpu/tiles.h"
#include "kernel/schedules/elements.h"

namespace ferrule::kernel::gpu {
namespace {

/// Zero in the padding.
Reg readInput(Writer& writer, const std::vector<Expr>& pixel, const std::vector<Expr>& tap,
              const Expr& channel) {
  const Value node = writer.kernel.anchor;
  const Product::Run run = window(node, pixel, tap, channel);
  const int lanes = writer.lanes().count;
  const auto read = [&] {
    return Regs{writer.code.splat(Elements(writer).get(node->operands[0], run.index), lanes)};
  };
  const auto zero = [&] { return Regs{writer.code.constant(0, {node->dtype(), lanes})}; };
  return writer.code.choose(writer.allNonNegative(run.inside), read, zero)[0];
}

Shape tapsOf(Value node) {
  const auto& conv = *node->as<prim::Convolution>();
  return {conv.taps.begin(), conv.taps.end()};
}

}  // namespace

void scheduleConvolution(Writer& writer) {
  const Value node = writer.kernel.anchor;
  const Value weight = node->operands[1];
  const Shape pixels(node->sizes().begin(), node->sizes().end() - 1);
  const Shape taps = tapsOf(node);
  const Expr rows = product(pixels);
  const Expr& channels = weight->size(-2);
  const Expr& columns = weight->size(-1);
  const TileShape shape = chooseTile(
      writer, node->dtype(), {weight->size(0), rows, columns, channels, product(taps).offset()});
  const Shape blocks = {weight->size(0), ceilDiv(rows, shape.rows()),
                        ceilDiv(columns, shape.columns())};
  const std::vector<Expr> block = unflatten(writer.group(product(blocks), shape.threads()), blocks);
  const Expr group = writer.let(block[0], blocks[0]);

  std::vector<Expr> tap;
  const Side left{writer.let(block[1], blocks[1]) * shape.rows(), rows, true,
                  [&](const Expr& row, const Expr& channel) {
                    return readInput(writer, unflatten(row, pixels), tap,
                                     group * channels + channel);
                  }};
  const Side right{writer.let(block[2], blocks[2]) * shape.columns(), columns, false,
                   [&](const Expr& column, const Expr& channel) {
                     std::vector<Expr> index = {group};
                     index.insert(index.end(), tap.begin(), tap.end());
                     index.insert(index.end(), {channel, column});
                     return Elements(writer).get(weight, index);
                   }};
  Tiles tiles(writer, node->dtype(), shape);
  Shape steps = taps;
  steps.push_back(ceilDiv(channels, shape.depth));
  const Regs sums = tiles.multiply(left, right, product(steps), [&](const Expr& step) {
    tap = unflatten(step, steps);
    const Expr number = writer.let(tap.back(), steps.back());
    tap.pop_back();
    return DepthBlock{number, channels};
  });
  tiles.finish(sums, left, right, [&](const Expr& row, const Expr& column) {
    std::vector<Expr> index = unflatten(row, pixels);
    index.push_back(group * columns + column);
    return index;
  });
}

// It uses each input too seldom for local memory to beat the caches.
void scheduleDepthwise(Writer& writer) {
  const Value node = writer.kernel.anchor;
  const Shape taps = tapsOf(node);
  const int lanes = chooseLanes(writer, node->size(-1), 2);
  forEachVector(writer, node->sizes(), lanes, [&](const std::vector<Expr>& index) {
    const std::vector<Expr> variables = writer.names.fresh(taps);
    std::vector<Expr> loops = variables;
    std::erase(loops, Expr(0));
    const auto add = [&](const std::vector<Expr>& tap, const Regs& sum) {
      const Reg input = readInput(writer, {index.begin(), index.end() - 1}, tap, index.back());
      const Reg weight =
          Elements(writer).get(node->operands[1], {dot(tap, denseStrides(taps)), index.back()});
      return Regs{writer.code.fma(input, weight, sum[0])};
    };
    const Regs sum =
        writer.nest(loops, variables, {writer.code.constant(0, {node->dtype(), lanes})}, add);
    Elements(writer).finishAnchor(index, sum[0]);
  });
}

}  // namespace ferrule::kernel::gpu

// Matmul by a packed weight, for a driver that runs on the CPU. There the caches do what local
// memory does on a GPU, so each thread sums its tile straight from the operands, without barriers.
#include <algorithm>
#include <bit>

#include "kernel/gpu/schedules.h"
#include "kernel/gpu/tiles.h"

namespace ferrule::kernel::gpu {
namespace {

/// Small groups spread evenly over the cores.
constexpr int64_t kMostThreads = 8;

}  // namespace

void schedulePanelMatmul(Writer& writer) {
  Builder& code = writer.code;
  const Value node = writer.kernel.anchor;
  const DType dtype = node->dtype();
  const Value left = node->operands[0];
  const Value panels = node->operands[1];
  const Expr& rows = node->size(0);
  const Expr& columns = node->size(1);
  const int width = panelLanes(dtype);
  const auto native = static_cast<unsigned>(writer.gpu()->lanes * 4 / byteSize(dtype));
  const int lanes = std::min(static_cast<int>(std::bit_floor(native)), width);
  const int64_t height =
      std::min(writer.choose("rows", {6, 4}), std::max<int64_t>(rows.constant().value_or(6), 1));
  const int64_t vectors = writer.choose("vectors", {height <= 3 ? 4 : 2, 2, 4});

  // Neighbouring threads share their panels.
  const Shape tiles = {ceilDiv(columns, vectors * lanes), ceilDiv(rows, height)};
  const std::vector<Expr> tile = unflatten(writer.item(product(tiles), kMostThreads), tiles);
  const Expr firstColumn = writer.let(tile[0], tiles[0]) * vectors * lanes;
  const Expr firstRow = writer.let(tile[1], tiles[1]) * height;

  // Past the edges a tile repeats the last row and the last panel, and drops those sums.
  Regs lines;
  for (int64_t i = 0; i < height; ++i) {
    const Expr row = writer.let(min(firstRow + i, rows - 1), rows);
    lines.push_back(writer.address(writer.plan.storageOf(left), {row, 0}));
  }
  Regs strips;
  for (int64_t v = 0; v < vectors; ++v) {
    const Expr column = firstColumn + v * lanes;
    const Expr panel = min(floorDiv(column, width), panels->size(0) - 1);
    strips.push_back(writer.address(writer.plan.storageOf(panels), {panel, 0, mod(column, width)}));
  }
  const auto step = [&](const Expr& k, Regs sums) {
    Regs weights;
    for (const Reg strip : strips) {
      weights.push_back(code.load({dtype, lanes}, writer.advance(strip, k * width, dtype)));
    }
    for (int64_t i = 0; i < height; ++i) {
      const Reg factor = code.load({dtype}, writer.advance(lines[i], k, dtype));
      for (int64_t v = 0; v < vectors; ++v) {
        sums[i * vectors + v] = code.fma(factor, weights[v], sums[i * vectors + v]);
      }
    }
    return sums;
  };
  const Regs zeros(height * vectors, code.constant(0, {dtype, lanes}));
  const Regs sums = writer.loop(Span::whole(left->size(1)), zeros, step);

  const TileShape shape{.rowsEach = static_cast<int>(height),
                        .vectorsEach = static_cast<int>(vectors),
                        .lanes = lanes};
  const auto index = [](const Expr& row, const Expr& column) { return std::vector{row, column}; };
  forEachSum(writer, sums, [&](const Expr& number, Reg sum) {
    finishVector(writer, shape, {firstRow, rows}, {firstColumn, columns}, index,
                 floorDiv(number, vectors), mod(number, vectors) * lanes, sum);
  });
}

}  // namespace ferrule::kernel::gpu

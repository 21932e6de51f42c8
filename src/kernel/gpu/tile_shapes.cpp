// Chooses the shape of a tile.
#include <algorithm>
#include <array>

#include "kernel/gpu/tiles.h"

namespace ferrule::kernel::gpu {
namespace {

/// From the largest down. A larger one reads less memory for each product, but makes fewer groups.
constexpr std::array<TileShape, 4> kShapes = {{
    {.rowsEach = 8,
     .vectorsEach = 2,
     .lanes = 4,
     .threadsDown = 16,
     .threadsAcross = 16,
     .depth = 8},
    {.rowsEach = 4,
     .vectorsEach = 1,
     .lanes = 4,
     .threadsDown = 16,
     .threadsAcross = 16,
     .depth = 16},
    {.rowsEach = 2,
     .vectorsEach = 1,
     .lanes = 2,
     .threadsDown = 16,
     .threadsAcross = 16,
     .depth = 32},
    {.rowsEach = 1,
     .vectorsEach = 1,
     .lanes = 1,
     .threadsDown = 16,
     .threadsAcross = 16,
     .depth = 64},
}};

struct Typical {
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool keepsTile;
};

int64_t countOf(int64_t length, int64_t each) { return (length + each - 1) / each; }

int64_t localBytes(const TileShape& shape, DType dtype, bool keepsTile) {
  const int64_t rows = shape.rows() + shape.lanes;
  const int64_t columns = shape.columns() + shape.lanes;
  const int64_t kept = keepsTile ? rows * (columns + shape.threadsAcross) : 0;
  return ((rows + columns) * (shape.depth + shape.lanes) + kept) * byteSize(dtype) + 64;
}

TileShape forGpu(const Writer& writer, DType dtype, const Typical& sizes) {
  const auto groups = [&](const TileShape& shape) {
    return sizes.batch * countOf(sizes.rows, shape.rows()) *
           countOf(sizes.columns, shape.columns());
  };
  // The first takes too many registers for F64, or beside a second tile.
  const int64_t first = dtype == DType::F64 || sizes.keepsTile ? 1 : 0;
  const int64_t last = sizes.keepsTile ? 1 : std::ssize(kShapes) - 1;
  int64_t usual = first;
  while (usual < last &&
         groups(kShapes[usual]) < int64_t{usual == 0 ? 4 : 1} * writer.gpu()->units) {
    ++usual;
  }
  return kShapes[writer.choose(
      "tile", {usual, std::max(usual - 1, first), std::min<int64_t>(usual + 1, 3)})];
}

/// A CPU has few registers, but wide ones, and its barriers cost much.
TileShape forCpu(const Writer& writer, DType dtype, const Typical& sizes) {
  TileShape shape;
  shape.lanes = writer.gpu()->lanes * 4 / byteSize(dtype);
  shape.vectorsEach = 2;
  shape.rowsEach = static_cast<int>(writer.choose("rows", {sizes.keepsTile ? 4 : 6, 4, 6}));
  const int64_t strips = countOf(sizes.rows, shape.rowsEach);
  const int64_t most = writer.choose("threads down", {24, 12, 48});
  shape.threadsDown = static_cast<int>(countOf(strips, countOf(strips, most)));
  shape.threadsAcross = static_cast<int>(writer.choose("threads across", {4, 2, 8}));
  shape.depth = 128;
  return shape;
}

void halve(int& count) { count = (count + 1) / 2; }

/// Returns false if nothing is left to shrink.
bool shrink(TileShape& shape) {
  if (shape.threads() > 1) {
    halve(shape.threadsDown > shape.threadsAcross ? shape.threadsDown : shape.threadsAcross);
  } else if (shape.lanes > 1) {
    halve(shape.lanes);
  } else {
    return false;
  }
  return true;
}

}  // namespace

TileShape chooseTile(const Writer& writer, DType dtype, const ProductSizes& given) {
  const auto typical = [](const Expr& size) {
    return std::max<int64_t>(generousHint(size, 64), 1);
  };
  const Typical sizes{given.batch.hint(), typical(given.rows), typical(given.columns),
                      typical(given.depth), given.keepsTile};
  const Gpu& gpu = *writer.gpu();
  TileShape shape = gpu.lanes == 1 ? forGpu(writer, dtype, sizes) : forCpu(writer, dtype, sizes);
  shape.depth = writer.choose("depth", {shape.depth, shape.depth * 2, shape.depth / 2});
  while (shape.threadsDown > 1 && shape.rows() >= 2 * sizes.rows) halve(shape.threadsDown);
  while (shape.threadsAcross > 1 && shape.columns() >= 2 * sizes.columns)
    halve(shape.threadsAcross);
  while (shape.threads() > gpu.threads) shrink(shape);
  while (shape.depth > shape.lanes && shape.depth >= 2 * sizes.depth) shape.depth /= 2;
  while (localBytes(shape, dtype, sizes.keepsTile) > gpu.localBytes) {
    if (shape.depth > std::max(shape.lanes, 8) || !shrink(shape)) shape.depth /= 2;
  }
  // A kept tile is a left operand in turn, in whole blocks.
  while (sizes.keepsTile && shape.columns() % shape.depth != 0) shape.depth /= 2;
  return shape;
}

}  // namespace ferrule::kernel::gpu

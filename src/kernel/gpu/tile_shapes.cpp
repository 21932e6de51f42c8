#include "kernel/gpu/tile_shapes.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace ferrule::kernel::gpu {
namespace {

/// From the largest down. A larger one reads less memory for each product, but makes fewer groups.
constexpr std::array<TileShape, 7> kShapes = {{
    {8, 2, 16, 16, 1, 16},
    {8, 1, 16, 16, 1, 16},
    {4, 1, 16, 16, 1, 32},
    {4, 1, 8, 16, 2, 32},
    {4, 1, 8, 8, 4, 64},
    {4, 1, 4, 8, 8, 128},
    {4, 1, 4, 4, 16, 128},
}};
constexpr std::array<TileShape, 3> kKeptShapes = {{
    {4, 1, 16, 16, 1, 32},
    {2, 1, 16, 16, 1, 64},
    {1, 1, 16, 16, 1, 64},
}};

/// To tuning.
constexpr size_t kMostOffered = 4;

struct Typical {
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t passes;
  bool keepsTile;
};

int64_t countOf(int64_t length, int64_t each) { return (length + each - 1) / each; }

int64_t localBytes(const TileShape& shape, DType dtype, bool keepsTile) {
  const int64_t kept = shape.rows() * (shape.columns() + shape.lanes + shape.threadsAcross);
  return (shape.localElements() + (keepsTile ? kept : 0)) * byteSize(dtype) + 64;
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
  if (shape.slices > 1) {
    halve(shape.slices);
  } else if (shape.threads() > 1) {
    halve(shape.threadsDown > shape.threadsAcross ? shape.threadsDown : shape.threadsAcross);
  } else if (shape.lanes > 1) {
    halve(shape.lanes);
  } else {
    return false;
  }
  return true;
}

/// Cuts the shape down to the product and to the device.
TileShape fit(TileShape shape, const Gpu& gpu, DType dtype, const Typical& sizes) {
  const auto halveDepth = [&] {
    shape.depth /= 2;
    if (shape.depth < int64_t{shape.slices} * shape.lanes) halve(shape.slices);
  };
  while (shape.threadsDown > 1 && shape.rows() >= 2 * sizes.rows) halve(shape.threadsDown);
  while (shape.threadsAcross > 1 && shape.columns() >= 2 * sizes.columns)
    halve(shape.threadsAcross);
  while (shape.threads() > gpu.threads) shrink(shape);
  while (shape.depth > shape.lanes && shape.depth >= 2 * sizes.depth) halveDepth();
  while (localBytes(shape, dtype, sizes.keepsTile) > gpu.localBytes) {
    if (shape.depth > std::max(shape.lanes, 8) || !shrink(shape)) halveDepth();
  }
  // A kept tile is a left operand in turn, in whole blocks.
  while (sizes.keepsTile && shape.columns() % shape.depth != 0) halveDepth();
  return shape;
}

/// Roughly, the cycles of the busiest compute unit.
double cost(const TileShape& shape, const Gpu& gpu, const Typical& sizes) {
  const auto real = [](int64_t number) { return static_cast<double>(number); };
  const int64_t groups =
      sizes.batch * countOf(sizes.rows, shape.rows()) * countOf(sizes.columns, shape.columns());
  const double turns = real(countOf(groups, gpu.units));
  const double steps = real(sizes.passes * countOf(sizes.depth, shape.depth));
  const double area = real(shape.rows() * shape.columns());
  const double reads = 1.0 / shape.rowsEach + 1.0 / (shape.vectorsEach * shape.lanes);
  const double block =
      real(shape.depth) * (area * (1 + reads) / 128 + real(shape.rows() + shape.columns()) / 16);
  return steps * (turns * block + 200) + turns * area * shape.slices / 16;
}

TileShape forGpu(const Writer& writer, DType dtype, const Typical& sizes) {
  const Gpu& gpu = *writer.gpu();
  std::span<const TileShape> shapes = kShapes;
  if (sizes.keepsTile) {
    shapes = kKeptShapes;
  } else if (dtype == DType::F64) {
    shapes = shapes.subspan(1);  // the first would take too many registers
  }
  std::vector<int64_t> ranking(shapes.size());
  std::iota(ranking.begin(), ranking.end(), 0);
  std::ranges::stable_sort(ranking, {}, [&](int64_t number) {
    return cost(fit(shapes[number], gpu, dtype, sizes), gpu, sizes);
  });
  ranking.resize(std::min(ranking.size(), kMostOffered));
  return shapes[writer.choose("tile", ranking)];
}

}  // namespace

int64_t TileShape::localElements() const {
  const int64_t operands = countOf(leftElements(), lanes) * lanes + (columns() + lanes) * depth;
  return std::max(operands, slices > 1 ? slices * rows() * columns() : 0);
}

TileShape chooseTile(const Writer& writer, DType dtype, const ProductSizes& given) {
  const auto typical = [](const Expr& size) {
    return std::max<int64_t>(generousHint(size, 64), 1);
  };
  const Typical sizes{given.batch.hint(),   typical(given.rows), typical(given.columns),
                      typical(given.depth), given.passes,        given.keepsTile};
  TileShape shape =
      writer.hasGpuThreads() ? forGpu(writer, dtype, sizes) : forCpu(writer, dtype, sizes);
  shape.depth = writer.choose("depth", {shape.depth, shape.depth * 2, shape.depth / 2});
  return fit(shape, *writer.gpu(), dtype, sizes);
}

}  // namespace ferrule::kernel::gpu

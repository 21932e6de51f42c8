// How the threads of a group share one tile of a product.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel::gpu {

struct TileShape {
  int rowsEach = 4;     ///< of one thread
  int vectorsEach = 1;  ///< likewise
  int threadsDown = 1;
  int threadsAcross = 1;
  /// So many threads share the depth of each sum, which keeps a device busy on a small result.
  int slices = 1;
  int64_t depth = 16;  ///< of one block of the operands
  int lanes = 4;

  int threads() const { return threadsDown * threadsAcross * slices; }
  int64_t rows() const { return int64_t{rowsEach} * threadsDown; }
  int64_t columns() const { return int64_t{vectorsEach} * lanes * threadsAcross; }

  // Elements of local memory. Each line is one vector longer than its contents, which spreads a
  // column over the banks. The slices' sums take the place of the operands at the end.
  int64_t leftElements() const { return (rows() + lanes) * (depth + lanes); }
  int64_t localElements() const;
};

/// Of a batch of products.
struct ProductSizes {
  Expr batch;
  Expr rows;
  Expr columns;
  Expr depth;
  /// A convolution goes through the depth once for each tap.
  int64_t passes = 1;
  /// Local memory also holds a tile of results, and a column of them for each thread across. Such
  /// a shape has one slice.
  bool keepsTile = false;
};

/// One that fits the device, and gives it enough groups.
TileShape chooseTile(const Writer& writer, DType dtype, const ProductSizes& sizes);

}  // namespace ferrule::kernel::gpu

// The tiled product that matmul, convolution and attention share.
//
// A group computes one tile of the result. It copies a block of each operand's depth to local
// memory, and each thread then multiplies a few rows by a few vectors of columns in registers.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel::gpu {

struct TileShape {
  int rowsEach = 4;     ///< of one thread
  int vectorsEach = 1;  ///< likewise
  int lanes = 4;
  int threadsDown = 1;
  int threadsAcross = 1;
  int64_t depth = 16;

  int threads() const { return threadsDown * threadsAcross; }
  int64_t rows() const { return int64_t{rowsEach} * threadsDown; }
  int64_t columns() const { return int64_t{vectorsEach} * lanes * threadsAcross; }
};

/// Of a batch of products.
struct ProductSizes {
  Expr batch;
  Expr rows;
  Expr columns;
  Expr depth;
  /// Local memory also holds a tile of results, and a column of them for each thread across.
  bool keepsTile = false;
};

/// One that fits the device, and gives it enough groups.
TileShape chooseTile(const Writer& writer, DType dtype, const ProductSizes& sizes);

/// The rows of the left operand, or the columns of the right one, that a tile needs.
struct Side {
  Expr first;
  Expr extent;
  bool alongDepth = true;  ///< which way its memory is contiguous
  std::function<Reg(const Expr& position, const Expr& depth)> element;
};

/// A block of an operand in local memory.
struct Panel {
  Reg memory;
  int64_t positionStride = 1;
  int64_t depthStride = 1;
};

class Tiles {
 public:
  /// The groups must be set already.
  Tiles(Writer& writer, DType dtype, const TileShape& shape);

  /// A thread's sums, row by row.
  Regs zeros() const;
  /// Within the tile: one of the thread's rows, and the start of one of its vectors.
  Expr row(const Expr& number) const { return down_ * shape_.rowsEach + number; }
  Expr column(const Expr& vector) const {
    return (vector * shape_.threadsAcross + across_) * shape_.lanes;
  }
  const Expr& across() const { return across_; }

  /// Adds the product over block number `block` of a depth of this extent.
  Regs add(const Regs& sums, const Side& left, const Side& right, const Expr& block,
           const Expr& extent);
  /// The same, with a left operand that the group has just written.
  Regs add(const Regs& sums, const Panel& left, const Side& right, const Expr& block,
           const Expr& extent);

  /// Runs the kernel's epilogue on the sums that lie inside the result.
  void finish(const Regs& sums, const Side& rows, const Side& columns,
              const std::function<std::vector<Expr>(const Expr& row, const Expr& column)>& index);

 private:
  void copy(const Side& side, int64_t length, const Expr& block, const Expr& extent,
            const Panel& panel);

  Writer& writer_;
  Builder& code_;
  DType dtype_;
  TileShape shape_;
  Expr down_;
  Expr across_;
  Reg left_;
  Reg right_;
};

}  // namespace ferrule::kernel::gpu

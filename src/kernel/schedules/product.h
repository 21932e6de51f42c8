// The blocked, threaded matrix product behind both matmul and convolution.
//
// A task takes a block of rows and a block of columns. For each block of depth, the panels of the
// right operand stay in the level 2 cache while strips of the left one pass by, read where they
// lie; the next panels are prefetched meanwhile. The epilogue runs on each strip as it is finished.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {

/// `batches` products of `rows` by `segments * depth` by `columns`, over the anchor's two operands.
/// Where those are narrow, depth is counted in words.
struct Product {
  /// A run of `depth` contiguous elements of the left operand.
  struct Run {
    std::vector<Expr> index;        ///< of its first element
    std::vector<Expr> inside = {};  ///< it is all zeros unless each of these is at least 0
  };

  Shape batches;
  Expr rows;
  Expr columns;
  Expr segments = 1;
  Expr depth;
  bool packed = false;
  /// The left operand is contiguous along its rows instead, so a run's elements lie apart.
  bool transposed = false;
  /// Whether any run may be all zeros.
  bool padded = false;
  std::function<Run(const std::vector<Expr>& batch, const Expr& row, const Expr& segment)> left =
      {};
  /// The element of the anchor.
  std::function<std::vector<Expr>(const std::vector<Expr>& batch, const Expr& row,
                                  const Expr& column)>
      result = {};
};

void scheduleProduct(Writer& writer, const Product& problem);

}  // namespace ferrule::kernel

// The product of two matrices with compressed rows. One phase counts the entries of each row, so
// that the next can write them straight to their places.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "graph/builder.h"

namespace ferrule {

/// The operands of both phases start with the left positions and coordinates, then the right ones.
/// All are contiguous. The kernels trust them, so only `multiplyRows` makes these nodes.
enum class prim::ProductPhase : uint8_t {
  /// (..., an I64 of rank 0 whose checks fail unless both matrices are well formed) gives I64
  /// [R + 1]: 0, and then the number of entries in each row of the product.
  Count,
  /// (..., left values, right values, the running sum of the counts) gives the product's values.
  /// Its Byproduct is their coordinates.
  Fill,
};

struct CompressedRows {
  Value positions;    ///< I32 or I64 [R + 1]
  Value coordinates;  ///< I32 or I64 [entries]
  Value values;       ///< [entries]
  std::string name;   ///< for errors, such as "argument 'adjacency'"
};

/// The operands' columns may be unsorted or repeated; the result's are sorted and distinct, and an
/// entry whose terms cancel is kept. Bool values multiply as And and add as Or. The call fails if
/// an operand is malformed. `measure` turns the I64 count of rank 0 into a size. The result's
/// indices have `indexType`.
CompressedRows multiplyRows(GraphBuilder& builder, const CompressedRows& left,
                            const CompressedRows& right, const Expr& columns, DType indexType,
                            const std::function<Expr(Value)>& measure);

}  // namespace ferrule

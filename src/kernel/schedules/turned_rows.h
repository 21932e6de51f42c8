// Rows of a product's transposed left operand, turned in cache into the runs that a strip reads.
// The gradients of weights are such products.
#pragma once

#include "kernel/schedules/product_operands.h"

namespace ferrule::kernel {

/// This task's memory for at most `rows` by `depth` elements.
class TurnedRows {
 public:
  TurnedRows(ProductOperands& operands, int64_t rows, int64_t depth);

  void fill(const Span& rows, const Span& depth);
  /// Counted from the first row that was filled.
  Reg row(const Expr& number);

 private:
  Regs loadSquare(const Expr& row, const std::vector<Expr>& depths, Reg mask);

  ProductOperands& operands_;
  Writer& writer_;
  DType dtype_;
  int side_;
  int64_t stride_;
  Reg memory_;
};

}  // namespace ferrule::kernel

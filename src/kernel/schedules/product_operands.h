// Where one task of a product finds its operands, and the strips that are too shallow for a call.
#pragma once

#include "kernel/schedules/product.h"

namespace ferrule::kernel {

/// The lines of a wider strip of results are too many to ask for at once.
constexpr int64_t kMostPrefetchedColumns = 96;

class ProductOperands {
 public:
  /// No run is read for more than `longestRun` elements.
  ProductOperands(Writer& writer, const Product& problem, std::vector<Expr> batch,
                  int64_t longestRun);

  /// The left operand's run of a row and segment, from `depth` on, or zeros.
  Reg run(const Expr& row, const Expr& segment, const Expr& depth);
  /// An element of the packed right operand.
  Reg packed(const Expr& panel, const Expr& depth, const Expr& lane);

  Writer& writer;
  const Product& problem;
  const std::vector<Expr> batch;

 private:
  Reg zeros_;
};

/// With little depth, a call and a trip through memory cost a strip as much as its products.
bool goesInLine(const Writer& writer, const Product& problem);

/// Multiplies a strip in line, and runs the epilogue on the registers.
void multiplyShallowStrip(ProductOperands& operands, const Expr& firstRow, const Span& columns);

}  // namespace ferrule::kernel

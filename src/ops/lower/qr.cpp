// The QR factorization and products of Householder's reflectors, with LAPACK's signs.
#include "ops/lower/matrices.h"

namespace ferrule::ops {
namespace {

/// `Q x`, or `Q' x`. With the vectors as the columns of V and their scales on the diagonal of D,
/// the product of the reflectors is `Q = I - V (I + D S)^-1 D V'`, where S is the part of `V' V`
/// above the diagonal. So all are applied at once, by products and one triangular system.
Tensor reflected(const Factors& qr, const Tensor& x, bool transpose) {
  const Tensor vectors = unitLowerTriangle(firstColumns(qr.packed, qr.steps.size(-1)));
  const Tensor scales = qr.steps.unsqueeze(qr.steps.rank());
  const Tensor overlaps = scales * times(transposed(vectors), vectors);
  const Tensor projections = scales * times(transposed(vectors), x);
  const Tensor amounts =
      transpose ? solveLower(unitLowerTriangle(overlaps), projections)
                : solveUpper(transposed(unitLowerTriangle(transposed(overlaps))), projections);
  return x - times(vectors, amounts);
}

/// As many columns of Q as the call's first result has.
Tensor columnsOfQ(Call& call, const Factors& qr) {
  return reflected(qr, identityMatrices(qr.packed, call.sizes()), false).cast(call.dtype());
}

Results factor(Call& call) {
  const Factors qr = factorize(prim::Recurrence::Qr, matrixArgument(call, "A"));
  const Expr rows = call.sizes(1).at(qr.packed.rank() - 2);
  const Tensor r = upperTriangle(firstRows(qr.packed, rows)).cast(call.dtype());
  return {call.text("mode") == "r" ? r.full(0.0, call.sizes()) : columnsOfQ(call, qr), r};
}

Results packedFactors(Call& call) {
  const Factors qr = factorize(prim::Recurrence::Qr, matrixArgument(call, "self"));
  return {qr.packed.cast(call.dtype()), qr.steps.cast(call.dtype())};
}

Tensor householderProduct(Call& call) {
  return columnsOfQ(call, {matrixArgument(call, "input"), matrixArgument(call, "tau")});
}

Tensor multiplyByQ(Call& call) {
  const Factors qr{matrixArgument(call, "self"), matrixArgument(call, "input2")};
  const Tensor x = matrixArgument(call, "input3");
  const bool transpose = call.flag("transpose");
  if (call.flag("left")) return reflected(qr, x, transpose).cast(call.dtype());
  return transposed(reflected(qr, transposed(x), !transpose)).cast(call.dtype());
}

}  // namespace

void addQrFactorizations(OperatorTable& table) {
  table.add("linalg_qr", factor);
  table.add("geqrf", packedFactors);
  table.add("linalg_householder_product", householderProduct);
  table.add("ormqr", multiplyByQ);
}

}  // namespace ferrule::ops

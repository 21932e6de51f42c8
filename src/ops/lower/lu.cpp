// The LU factorization, and the solutions, inverses and determinants that come from it.
#include "ops/lower/matrices.h"

namespace ferrule::ops {
namespace {

Factors factorArgument(Call& call) {
  if (call.has("pivot") && !call.flag("pivot")) refuse("LU without pivoting is not supported");
  return factorize(prim::Recurrence::Lu, matrixArgument(call, "A"));
}

/// Torch counts pivots from 1.
Tensor pivotResult(const Factors& lu) { return lu.steps.cast(DType::I32) + 1; }

Factors givenFactors(Call& call, Call::Name packedName, Call::Name pivotsName) {
  const Tensor packed = matrixArgument(call, packedName);
  const Tensor pivots = call.tensor(pivotsName, DType::I64);
  const Tensor valid = less(0, pivots) & lessEqual(pivots, pivots.index(packed.size(-2), {}));
  return {packed, (pivots - 1).check(valid, call.failure("pivot out of range")).cast(DType::F64)};
}

Tensor status(Call& call, const Factors& lu) {
  return reportedStatus(call, firstFailure(equal(diagonal(lu.packed), 0)), kSingular);
}

Tensor exchangeRows(const Tensor& x, const Tensor& pivots) {
  return sweep(prim::Recurrence::Exchange, x, pivots.unsqueeze(pivots.rank() - 1));
}

/// The exchanges in reverse order, which is their usual order on the rows upside down.
Tensor restoreRows(const Tensor& x, const Tensor& pivots) {
  const Tensor last = x.index(x.size(-2) - 1, {}).cast(DType::F64);
  const Tensor restored =
      exchangeRows(x.flip({x.rank() - 2}), last - pivots.flip({pivots.rank() - 1}));
  return restored.flip({restored.rank() - 2});
}

/// Solves with the factored matrix or its transpose.
Tensor solve(const Factors& lu, const Tensor& b, bool transpose) {
  const Tensor lower = unitLowerTriangle(lu.packed);
  if (!transpose) return solveUpper(lu.packed, solveLower(lower, exchangeRows(b, lu.steps)));
  return restoreRows(solveUpper(transposed(lower), solveLower(transposed(lu.packed), b)), lu.steps);
}

Tensor solveOnSide(Call& call, const Factors& lu, const Tensor& b, bool transpose) {
  if (call.flag("left")) return solve(lu, b, transpose);
  return transposed(solve(lu, transposed(b), !transpose));
}

Results factor(Call& call) {
  const Factors lu = factorArgument(call);
  return {lu.packed.cast(call.dtype()), pivotResult(lu), status(call, lu)};
}

Results unpack(const Factors& lu, DType dtype) {
  const Expr steps = min(lu.packed.size(-2), lu.packed.size(-1));
  const Expr& rows = lu.packed.size(-2);
  const Tensor permutation = exchangeRows(identityMatrices(lu.packed, {rows, rows}), lu.steps);
  return {transposed(permutation).cast(dtype),
          unitLowerTriangle(firstColumns(lu.packed, steps)).cast(dtype),
          upperTriangle(firstRows(lu.packed, steps)).cast(dtype)};
}

Results unpackGiven(Call& call) {
  call.ignore({"unpack_data", "unpack_pivots"});  // what is not wanted is declared empty
  return unpack(givenFactors(call, "LU_data", "LU_pivots"), call.dtype());
}

Tensor solveGiven(Call& call) {
  const Factors lu = givenFactors(call, "LU", "pivots");
  return solveOnSide(call, lu, matrixArgument(call, "B"), call.flag("adjoint")).cast(call.dtype());
}

Results solveSystem(Call& call) {
  const Factors lu = factorArgument(call);
  const Tensor b = matrixArgument(call, "B");
  const bool vectors = call.rank() < lu.packed.rank();
  const Tensor x = solveOnSide(call, lu, vectors ? b.unsqueeze(b.rank()) : b, false);
  return {x.reshape(call.sizes()).cast(call.dtype()), lu.packed.cast(call.dtype()), pivotResult(lu),
          status(call, lu)};
}

Results inverse(Call& call) {
  const Factors lu = factorArgument(call);
  const Tensor x = solve(lu, identityMatrices(lu.packed, lu.packed.sizes()), false);
  return {x.cast(call.dtype()), status(call, lu)};
}

/// Numbers whose product along the last axis is the determinant.
Tensor signedPivots(const Factors& lu) {
  const Tensor pivots = diagonal(lu.packed);
  const Tensor stays = equal(lu.steps, pivots.positions(pivots.rank() - 1).cast(DType::F64));
  return select(stays, pivots, -pivots);
}

// Eager's determinants factor the transpose of a contiguous matrix. Capture has seen to that.

Results determinant(Call& call) {
  const Factors lu = factorArgument(call);
  return {signedPivots(lu).reduce(ScalarOp::Mul, {call.rank()}).cast(call.dtype()),
          lu.packed.cast(call.dtype()), pivotResult(lu)};
}

Results logDeterminant(Call& call) {
  const Factors lu = factorArgument(call);
  const Tensor pivots = signedPivots(lu);
  const Tensor signs = less(0, pivots).cast(DType::F64) - less(pivots, 0).cast(DType::F64);
  return {signs.reduce(ScalarOp::Mul, {call.rank()}).cast(call.dtype()),
          log(abs(pivots)).reduce(ScalarOp::Add, {call.rank()}).cast(call.dtype()),
          lu.packed.cast(call.dtype()), pivotResult(lu)};
}

}  // namespace

void addLuFactorizations(OperatorTable& table) {
  table.add("linalg_lu_factor_ex", factor);
  table.add("linalg_lu", [](Call& call) { return unpack(factorArgument(call), call.dtype()); });
  table.add("lu_unpack", unpackGiven);
  table.add("linalg_lu_solve", solveGiven);
  table.add("_linalg_solve_ex", solveSystem);
  table.add("linalg_inv_ex", inverse);
  table.add("_linalg_det", determinant);
  table.add("_linalg_slogdet", logDeterminant);
}

}  // namespace ferrule::ops

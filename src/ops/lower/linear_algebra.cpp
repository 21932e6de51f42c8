// Triangular systems, Cholesky's factorization and the matrix exponential.
#include <cmath>
#include <limits>

#include "ops/lower/matrices.h"

namespace ferrule::ops {
namespace {

constexpr std::string_view kIndefinite = "the matrix is not positive-definite";

/// Solves with `a` or its transpose, as the call's `upper` and `unitriangular` describe `a`.
Tensor solveAsCalled(Call& call, Tensor a, const Tensor& b, bool transpose) {
  if (call.flag("unitriangular")) a = select(equal(identityMatrices(a, a.sizes()), 1), 1, a);
  if (transpose) a = transposed(a);
  return call.flag("upper") != transpose ? solveUpper(a, b) : solveLower(a, b);
}

Tensor solveTriangular(Call& call) {
  const Tensor a = matrixArgument(call, "self");
  const Tensor b = matrixArgument(call, "B");
  if (call.flag("left")) return solveAsCalled(call, a, b, false).cast(call.dtype());
  return transposed(solveAsCalled(call, a, transposed(b), true)).cast(call.dtype());
}

Results triangularSolve(Call& call) {
  const Tensor x = solveAsCalled(call, matrixArgument(call, "A"), matrixArgument(call, "self"),
                                 call.flag("transpose"));
  return {x.cast(call.dtype()), call.tensor("A").broadcast(call.sizes(1))};
}

/// The argument or its transpose: the one whose upper triangle holds what `upper` names.
Tensor asUpper(Call& call, const Tensor& x) { return call.flag("upper") ? x : transposed(x); }

Results cholesky(Call& call) {
  const Tensor root =
      sweep(prim::Recurrence::Cholesky, asUpper(call, matrixArgument(call, "self")));
  const Tensor factor = asUpper(call, upperTriangle(root)).cast(call.dtype());
  return {factor, reportedStatus(call, firstFailure(~less(0, diagonal(root))), kIndefinite)};
}

Tensor solveByRoot(const Tensor& upper, const Tensor& b) {
  return solveUpper(upper, solveLower(transposed(upper), b));
}

Tensor choleskySolve(Call& call) {
  const Tensor root = asUpper(call, matrixArgument(call, "input2"));
  return solveByRoot(root, matrixArgument(call, "self")).cast(call.dtype());
}

Tensor choleskyInverse(Call& call) {
  const Tensor root = asUpper(call, matrixArgument(call, "self"));
  requireSuccess(call, firstFailure(equal(diagonal(root), 0)), kSingular);
  const Tensor inverse = solveByRoot(root, identityMatrices(root, root.sizes()));
  // Eager's result is exactly symmetric.
  return ((inverse + transposed(inverse)) * 0.5).cast(call.dtype());
}

/// Taylor's series of degree 19, which is exact to rounding for a norm of at most 1. It is taken
/// four terms at a time, which needs seven products.
Tensor exponentialSeries(const Tensor& x) {
  constexpr int kGroup = 4;
  constexpr int kTerms = 20;
  std::vector<Tensor> powers = {identityMatrices(x, x.sizes()), x};
  while (powers.size() <= kGroup) powers.push_back(times(powers.back(), x));
  Tensor total = x.full(0.0, x.sizes());
  for (int term = kTerms - 1; term >= 0; --term) {
    total = multiplyAdd(powers[term % kGroup], 1 / std::tgamma(term + 1), total);
    if (term % kGroup == 0 && term > 0) total = times(total, powers[kGroup]);
  }
  return total;
}

/// Halves the matrix until the series suits it, and squares the result as often.
Tensor exponential(Call& call) {
  const Tensor x = matrixArgument(call, "self");
  const Tensor norm = abs(x)
                          .reduceKeeping(ScalarOp::Add, {x.rank() - 2})
                          .reduceKeeping(ScalarOp::Max, {x.rank() - 1});
  const Tensor finite = less(norm, std::numeric_limits<double>::infinity());
  const Tensor needed = map(ScalarOp::Ceil, {map(ScalarOp::Log2, {maximum(norm, 1)})});
  const Tensor halvings = select(finite, needed, 0);
  const Tensor series = exponentialSeries(x * map(ScalarOp::Pow, {0.5, halvings}));
  const Tensor result = select(finite, sweep(prim::Recurrence::Square, series, halvings),
                               std::numeric_limits<double>::quiet_NaN());
  return select(equal(x.index(x.size(-1), {}), 1), exp(x), result).cast(call.dtype());
}

Results checkErrors(Call& call) {
  call.ignore({"is_matrix"});
  const std::string function = call.text("api_name");
  const bool needsDefinite = function.find("cholesky") != std::string::npos;
  requireSuccess(call, call.tensor("info"),
                 concat(function, ": ", needsDefinite ? kIndefinite : kSingular));
  return std::vector<Tensor>();
}

}  // namespace

void addLinearAlgebra(OperatorTable& table) {
  table.add("linalg_solve_triangular", solveTriangular);
  table.add("triangular_solve", triangularSolve);
  table.add("linalg_cholesky_ex", cholesky);
  table.add("cholesky_solve", choleskySolve);
  table.add("cholesky_inverse", choleskyInverse);
  table.add("linalg_matrix_exp", exponential);
  table.add("_linalg_check_errors", checkErrors);
  addLuFactorizations(table);
  addQrFactorizations(table);
}

}  // namespace ferrule::ops

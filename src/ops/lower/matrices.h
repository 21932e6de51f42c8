// Batches of matrices in F64, for linear algebra. Working in F64 whatever the model's dtype keeps a
// result at least as near to the exact one as eager's is.
#pragma once

#include "graph/recurrence.h"
#include "ops/table.h"

namespace ferrule::ops {

/// The argument in F64. It is refused unless it is F32 or F64, which is all that eager takes.
Tensor matrixArgument(Call& call, Call::Name name);
Tensor sweep(prim::Recurrence recurrence, const Tensor& x);
/// The batches are broadcast.
Tensor sweep(prim::Recurrence recurrence, const Tensor& x, const Tensor& y);

/// What Lu and Qr give: the factors packed in one matrix, and a vector with one number per step.
struct Factors {
  Tensor packed;
  Tensor steps;
};
Factors factorize(prim::Recurrence recurrence, const Tensor& x);

Tensor transposed(const Tensor& x);
Tensor diagonal(const Tensor& x);
Tensor firstRows(const Tensor& x, const Expr& count);
Tensor firstColumns(const Tensor& x, const Expr& count);
Tensor identityMatrices(const Tensor& like, const Shape& sizes);
/// Zeros under the diagonal.
Tensor upperTriangle(const Tensor& x);
/// Ones on the diagonal and zeros above it.
Tensor unitLowerTriangle(const Tensor& x);
/// The batches are broadcast.
Tensor times(const Tensor& a, const Tensor& b);
/// `x` such that `a x = b`. Only the named triangle of `a` is read.
Tensor solveLower(const Tensor& a, const Tensor& b);
Tensor solveUpper(const Tensor& a, const Tensor& b);

void addLuFactorizations(OperatorTable& table);
void addQrFactorizations(OperatorTable& table);

/// LAPACK's status: 0, or one more than the first position along the last axis that has failed.
Tensor firstFailure(const Tensor& failed);
/// Makes the call fail unless every status is 0.
void requireSuccess(Call& call, const Tensor& status, std::string_view problem);
/// The status as a result, after requiring success if the call's `check_errors` says so.
Tensor reportedStatus(Call& call, const Tensor& status, std::string_view problem);

constexpr std::string_view kSingular = "the matrix is singular";

}  // namespace ferrule::ops

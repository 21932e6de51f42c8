#include "ops/lower/matrices.h"

namespace ferrule::ops {
namespace {

Shape batchOf(const Tensor& x) { return {x.sizes().begin(), x.sizes().end() - 2}; }

/// `x`, repeated over the batch that it has in common with `other`.
Value alongside(const Tensor& x, const Tensor& other) {
  Shape sizes = broadcastSizes(batchOf(x), batchOf(other));
  sizes.insert(sizes.end(), {x.size(-2), x.size(-1)});
  return x.broadcast(sizes).value();
}

/// How far each element lies above the diagonal.
Tensor height(const Tensor& x) { return x.positions(x.rank() - 1) - x.positions(x.rank() - 2); }

}  // namespace

Tensor matrixArgument(Call& call, Call::Name name) {
  const Tensor x = call.tensor(name);
  if (x.dtype() != DType::F32 && x.dtype() != DType::F64) {
    refuse(x.dtype(), " input is not supported; convert it to float32");
  }
  return x.cast(DType::F64);
}

Tensor sweep(prim::Recurrence recurrence, const Tensor& x) {
  return x.with(x.builder().add(prim::Sweep{recurrence}, {x.value()}, x.value()->type));
}

Tensor sweep(prim::Recurrence recurrence, const Tensor& x, const Tensor& y) {
  const Value first = alongside(x, y);
  if (y.isEmpty()) return x.with(first);
  return x.with(x.builder().add(prim::Sweep{recurrence}, {first, alongside(y, x)}, first->type));
}

Factors factorize(prim::Recurrence recurrence, const Tensor& x) {
  Shape sizes = batchOf(x);
  sizes.insert(sizes.end(), {x.size(-2) + 1, x.size(-1)});
  const Tensor both = sweep(recurrence, x.full(0.0, sizes).insert(x, axisVariables(x.sizes())));
  sizes = batchOf(x);
  sizes.push_back(min(x.size(-2), x.size(-1)));
  std::vector<Expr> index = axisVariables(sizes);
  index.insert(index.end() - 1, x.size(-2));
  return {firstRows(both, x.size(-2)), both.view(sizes, index)};
}

Tensor transposed(const Tensor& x) { return x.moveAxis(x.rank() - 1, x.rank() - 2); }

Tensor diagonal(const Tensor& x) {
  Shape sizes = batchOf(x);
  sizes.push_back(min(x.size(-2), x.size(-1)));
  std::vector<Expr> index = axisVariables(sizes);
  index.push_back(index.back());
  return x.view(sizes, index);
}

Tensor firstRows(const Tensor& x, const Expr& count) { return x.slice(-2, 0, count); }

Tensor firstColumns(const Tensor& x, const Expr& count) { return x.slice(-1, 0, count); }

Tensor identityMatrices(const Tensor& like, const Shape& sizes) {
  return equal(height(like.full(0.0, sizes)), 0).cast(DType::F64);
}

Tensor upperTriangle(const Tensor& x) { return select(less(height(x), 0), 0, x); }

Tensor unitLowerTriangle(const Tensor& x) {
  return select(less(height(x), 0), x, identityMatrices(x, x.sizes()));
}

Tensor times(const Tensor& a, const Tensor& b) {
  return a.with(a.builder().matmul(alongside(a, b), alongside(b, a)));
}

Tensor solveLower(const Tensor& a, const Tensor& b) {
  return sweep(prim::Recurrence::Substitute, b, a);
}

Tensor solveUpper(const Tensor& a, const Tensor& b) {
  const Tensor x = solveLower(a.flip({a.rank() - 2, a.rank() - 1}), b.flip({b.rank() - 2}));
  return x.flip({x.rank() - 2});
}

Tensor firstFailure(const Tensor& failed) {
  const int last = failed.rank() - 1;
  const Tensor none = failed.index(failed.size(last) + 1, {});
  const Tensor first =
      select(failed, failed.positions(last) + 1, none).reduce(ScalarOp::Min, {last});
  return select(less(first, none), first, 0);
}

void requireSuccess(Call& call, const Tensor& status, std::string_view problem) {
  call.assertAtRunTime(equal(status, 0).reduce(ScalarOp::Min, axisRange(0, status.rank())),
                       problem);
}

Tensor reportedStatus(Call& call, const Tensor& status, std::string_view problem) {
  if (call.flag("check_errors")) requireSuccess(call, status, problem);
  return status.cast(DType::I32);
}

}  // namespace ferrule::ops

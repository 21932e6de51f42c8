// Matrix products.
#include "ops/table.h"

namespace ferrule::ops {
namespace {

Shape batchSizes(const Tensor& x) { return {x.sizes().begin(), x.sizes().end() - 2}; }

Shape extended(Shape batch, const Expr& rows, const Expr& columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

/// Operands of at least two axes, whose batches broadcast.
Tensor multiplyMatrices(const Tensor& a, const Tensor& b) {
  const Shape batch = broadcastSizes(batchSizes(a), batchSizes(b));
  const Shape sizes = extended(batch, a.size(-2), b.size(-1));

  if (!isFloat(a.dtype())) {
    const Tensor products = a.unsqueeze(a.rank()) * b.unsqueeze(b.rank() - 2);
    return products.reduce(ScalarOp::Add, {products.rank() - 2});
  }
  if (b.rank() == 2 && a.rank() > 2) {
    // One tall product reuses `b` better than a batch of short ones.
    return multiplyMatrices(a.reshape({product(batch) * a.size(-2), a.size(-1)}), b).reshape(sizes);
  }
  const Tensor left = a.broadcast(extended(batch, a.size(-2), a.size(-1)));
  const Tensor right = b.broadcast(extended(batch, b.size(-2), b.size(-1)));
  return a.with(a.builder().matmul(left.value(), right.value()));
}

/// As `torch.matmul`: a vector is a row on the left and a column on the right.
Tensor multiply(Call& call, const Tensor& a, const Tensor& b) {
  call.require(a.rank() > 0 && b.rank() > 0, "the operands need at least one axis");
  return multiplyMatrices(a.rank() == 1 ? a.unsqueeze(0) : a, b.rank() == 1 ? b.unsqueeze(1) : b)
      .reshape(call.sizes());
}

/// The sum of a batch of products is one product over the batch and the inner axis together.
Tensor multiplyAndSum(Call& call, const Tensor& a, const Tensor& b) {
  const Expr inner = b.size(0) * b.size(1);
  return multiply(call, a.moveAxis(0, 1).reshape({a.size(1), inner}),
                  b.reshape({inner, b.size(2)}));
}

Lowering plainProduct(Call::Name right) {
  return [right](Call& call) { return multiply(call, call.operand("self"), call.operand(right)); };
}

/// `beta * self + alpha * (left @ right)`. A factor of 0 hides its term's NaNs.
Lowering addedProduct(Call::Name left, Call::Name right, decltype(&multiply) productOf = multiply) {
  return [=](Call& call) {
    const auto scaled = [&](const Tensor& term, Call::Name factor) {
      return call.asNumber(factor) == 1.0 ? term : term * call.coefficient(factor);
    };
    Tensor result = scaled(productOf(call, call.operand(left), call.operand(right)), "alpha");
    if (call.asNumber("alpha") == 0.0) result = result.full(0.0, result.sizes());
    const Tensor addend = call.operand("self");
    return call.asNumber("beta") == 0.0 ? result : result + scaled(addend, "beta");
  };
}

Tensor linear(Call& call) {
  const Tensor weight = call.operand("weight");
  const Tensor result =
      multiply(call, call.operand("input"), weight.rank() == 2 ? weight.permute({1, 0}) : weight);
  return call.has("bias") ? result + call.operand("bias") : result;
}

}  // namespace

void addMatmuls(OperatorTable& table) {
  table.add("mm bmm", plainProduct("mat2"));
  table.add("matmul", plainProduct("other"));
  table.add("mv", plainProduct("vec"));
  table.add("dot", plainProduct("tensor"));
  table.add("addmm", addedProduct("mat1", "mat2"));
  table.add("addmv", addedProduct("mat", "vec"));
  table.add("baddbmm", addedProduct("batch1", "batch2"));
  table.add("addbmm", addedProduct("batch1", "batch2", multiplyAndSum));
  table.add("linear", linear);
}

}  // namespace ferrule::ops

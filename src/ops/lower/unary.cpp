// Mathematical functions of one operand.
#include <numbers>

#include "ops/table.h"

namespace ferrule::ops {
namespace {

Lowering unary(Tensor (*function)(const Tensor&)) {
  return [function](Call& call) { return function(call.operand("self")); };
}

/// Adds an operation under its own name, which is also torch's.
void addDirect(OperatorTable& table, ScalarOp op, bool keepsIntegers) {
  table.add(concat(op, " prims.", op), [=](Call& call) {
    const Tensor x = call.operand("self");
    return keepsIntegers && !isFloat(x.dtype()) ? x : map(op, {x});
  });
}

Tensor sign(const Tensor& x) {
  if (x.dtype() == DType::Bool) return x;
  return less(0, x).cast(x.dtype()) - less(x, 0).cast(x.dtype());
}

Tensor angle(const Tensor& x) {
  return select(isNan(x), x, signBit(x).cast(x.dtype()) * std::numbers::pi);
}

}  // namespace

void addUnaryMath(OperatorTable& table) {
  using enum ScalarOp;
  for (const ScalarOp op :
       {Neg,  Sqrt, Exp,  Expm1, Log,  Log1p, Log2,  Log10, Sin, Cos,  Tan,   Asin,
        Acos, Atan, Sinh, Cosh,  Tanh, Asinh, Acosh, Atanh, Erf, Erfc, Lgamma}) {
    addDirect(table, op, /*keepsIntegers=*/false);
  }
  for (const ScalarOp op : {Floor, Ceil, Trunc, Round})
    addDirect(table, op, /*keepsIntegers=*/true);
  table.add("angle", unary(angle));
  table.add("abs prims.abs", unary(abs));
  table.add("sign sgn prims.sign", unary(sign));
  table.add("reciprocal prims.reciprocal", unary([](const Tensor& x) { return 1 / x; }));
  table.add("rsqrt prims.rsqrt", unary([](const Tensor& x) { return 1 / sqrt(x); }));
  table.add("exp2 prims.exp2", unary([](const Tensor& x) { return map(Pow, {2, x}); }));
}

}  // namespace ferrule::ops

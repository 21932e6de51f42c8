// Arithmetic on two or three operands, with broadcasting and promotion.
#include <cmath>

#include "ops/table.h"

namespace ferrule::ops {
namespace {

bool isScaled(Call& call) { return call.has("alpha") && call.asNumber("alpha") != 1.0; }

Tensor add(Call& call) {
  const Tensor a = call.operand("self");
  const Tensor b = call.operand("other");
  return isScaled(call) ? multiplyAdd(b, call.operand("alpha"), a) : a + b;
}

Tensor subtract(Call& call, Call::Name from, Call::Name what) {
  const Tensor a = call.operand(from);
  const Tensor b = call.operand(what);
  return isScaled(call) ? multiplyAdd(b, -call.operand("alpha"), a) : a - b;
}

bool isOneNumber(Call& call, Call::Name name) {
  return !call.isTensor(name) || product(call.tensor(name).sizes()) == 1;
}

/// Eager does not round a factor or a divisor that is one number to the other's half type.
Tensor rightOperand(Call& call) {
  return isOneNumber(call, "other") ? call.coefficient("other") : call.operand("other");
}

Tensor checkedDivisor(Call& call, const Tensor& divisor) {
  if (isFloat(divisor.dtype())) return divisor;
  if (divisor.dtype() == DType::Bool) refuse("bool division is not supported");
  return divisor.check(notEqual(divisor, 0), call.failure("integer division by zero"));
}

/// Where C's remainder and Python's differ.
Tensor signsDiffer(const Tensor& rest, const Tensor& divisor) {
  return notEqual(rest, 0) & notEqual(less(rest, 0), less(divisor, 0));
}

Tensor floorDivide(Call& call) {
  const Tensor a = call.operand("self");
  const Tensor b = checkedDivisor(call, rightOperand(call));
  const Tensor rest = map(ScalarOp::Rem, {a, b});
  const Tensor borrow = signsDiffer(rest, b).cast(a.dtype());
  if (!isFloat(a.dtype())) return a / b - borrow;
  // Python's method, which agrees with the remainder where floor(a / b) would not.
  const Tensor quotient = (a - rest) / b - borrow;
  const Tensor whole = floor(quotient);
  const Tensor nearest = select(less(0.5, quotient - whole), whole + 1, whole);
  const Tensor zero = map(ScalarOp::CopySign, {0, a / b});
  return select(equal(b, 0), a / b, select(equal(quotient, 0), zero, nearest));
}

Tensor divide(Call& call) {
  const std::string mode = call.has("rounding_mode") ? call.text("rounding_mode") : "";
  if (mode == "floor") return floorDivide(call);
  const Tensor quotient = call.operand("self") / checkedDivisor(call, rightOperand(call));
  call.require(mode.empty() || mode == "trunc", "unknown rounding_mode");
  if (mode.empty() || !isFloat(quotient.dtype())) return quotient;
  const bool rounded = !isOneNumber(call, "other");
  return map(ScalarOp::Trunc, {rounded ? quotient.cast(call.dtype()).widen() : quotient});
}

Tensor fmod(Call& call) {
  return map(ScalarOp::Rem, {call.operand("self"), checkedDivisor(call, call.operand("other"))});
}

Tensor remainder(Call& call) {
  const Tensor rest = fmod(call);
  const Tensor divisor = call.operand("other");
  return select(signsDiffer(rest, divisor), rest + divisor, rest);
}

Tensor powerBySquaring(const Tensor& base, int64_t exponent) {
  if (exponent == 0) return base.full(1.0, base.sizes());
  if (exponent == 1) return base;
  const Tensor even = powerBySquaring(base * base, exponent / 2);
  return exponent % 2 == 0 ? even : even * base;
}

Tensor integerPower(const Tensor& base, const Tensor& exponent) {
  if (base.dtype() == DType::Bool) return base | ~exponent;
  const auto bit = [&](int position) {
    return notEqual(map(ScalarOp::ShiftRight, {exponent, position}) & 1, 0);
  };
  Tensor result = select(bit(0), base, 1);
  const Tensor inverse = select(equal(abs(base), 1), result, 0);
  Tensor square = base;
  for (int position = 1; position < 8 * byteSize(base.dtype()); ++position) {
    square = square * square;
    result = result * select(bit(position), square, 1);
  }
  return select(less(exponent, 0), inverse, result);
}

Tensor power(Call& call, Call::Name exponentName) {
  const Tensor x = call.operand("self");
  const std::optional<double> exponent = call.asNumber(exponentName);
  if (!isFloat(x.dtype())) {
    if (!exponent) return integerPower(x, call.operand(exponentName));
    if (*exponent < 0) refuse("integers to negative integer powers are not allowed");
    return powerBySquaring(x, call.asSize(exponentName) ? call.integer(exponentName)
                                                        : static_cast<int64_t>(*exponent));
  }
  // The exponents that eager computes without `pow`; the roots differ from it at -inf and -0.
  for (const int small : {0, 1, 2, 3}) {
    if (exponent == small) return powerBySquaring(x, small);
  }
  if (exponent == -1) return 1 / x;
  if (exponent == -2) return 1 / (x * x);
  if (call.dtype() != DType::F16) {
    if (exponent == 0.5) return sqrt(x);
    if (exponent == -0.5) return 1 / sqrt(x);
  }
  return map(ScalarOp::Pow, {x, call.operand(exponentName)});
}

/// A number beyond the range of an integer dtype bounds nothing; it does not wrap.
Tensor bound(Call& call, Call::Name name) {
  const DType dtype = call.dtype();
  if (!isInteger(dtype) || call.isTensor(name)) return call.operand(name);
  const Tensor wide = call.tensor(name, DType::I64);
  const Tensor lowest = wide.full(identity(ScalarOp::Max, dtype), {});
  const Tensor highest = wide.full(identity(ScalarOp::Min, dtype), {});
  return minimum(maximum(wide, lowest), highest).cast(dtype);
}

Tensor clampBetween(Call& call, Call::Name low, Call::Name high) {
  Tensor x = call.operand("self");
  if (call.has(low)) x = maximum(x, bound(call, low));
  if (call.has(high)) x = minimum(x, bound(call, high));
  return x;
}

Lowering binary(ScalarOp op) {
  return [op](Call& call) { return map(op, {call.operand("self"), call.operand("other")}); };
}

Lowering skippingNan(ScalarOp op) {
  return [op](Call& call) {
    const Tensor a = call.operand("self");
    const Tensor b = call.operand("other");
    return select(isNan(a), b, select(isNan(b), a, map(op, {a, b})));
  };
}

/// Scales by the larger side, so that no square overflows.
Tensor hypot(Call& call) {
  const Tensor a = abs(call.operand("self"));
  const Tensor b = abs(call.operand("other"));
  const Tensor large = maximum(a, b);
  const Tensor ratio = select(equal(large, 0), 0, minimum(a, b) / large);
  return select(isInfinite(a) | isInfinite(b), HUGE_VAL,
                large * sqrt(multiplyAdd(ratio, ratio, 1)));
}

/// Starts from the nearer end, so that both ends are exact.
Tensor lerp(Call& call) {
  const Tensor start = call.operand("self");
  const Tensor end = call.operand("end");
  const Tensor weight = call.coefficient("weight");
  const Tensor nearStart = less(abs(weight), 0.5);
  return multiplyAdd(select(nearStart, weight, weight - 1), end - start,
                     select(nearStart, start, end));
}

}  // namespace

void addArithmetic(OperatorTable& table) {
  table.add("add.Tensor add.Scalar prims.add", add);
  table.add("sub.Tensor sub.Scalar prims.sub",
            [](Call& call) { return subtract(call, "self", "other"); });
  table.add("rsub.Tensor rsub.Scalar", [](Call& call) { return subtract(call, "other", "self"); });
  table.add("mul.Tensor mul.Scalar prims.mul",
            [](Call& call) { return call.operand("self") * rightOperand(call); });
  table.add("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode prims.div", divide);
  table.add("floor_divide floor_divide.Scalar", floorDivide);
  table.add("fmod.Tensor fmod.Scalar prims.fmod", fmod);
  table.add("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor prims.remainder", remainder);
  table.add("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar",
            [](Call& call) { return power(call, "exponent"); });
  table.add("prims.pow", [](Call& call) { return power(call, "other"); });
  table.add("maximum prims.maximum", binary(ScalarOp::Max));
  table.add("minimum prims.minimum", binary(ScalarOp::Min));
  table.add("fmax prims.fmax", skippingNan(ScalarOp::Max));
  table.add("fmin prims.fmin", skippingNan(ScalarOp::Min));
  table.add("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor",
            [](Call& call) { return clampBetween(call, "min", "max"); });
  table.add("hardtanh", [](Call& call) { return clampBetween(call, "min_val", "max_val"); });
  table.add("atan2 prims.atan2", binary(ScalarOp::Atan2));
  table.add("copysign.Tensor copysign.Scalar", binary(ScalarOp::CopySign));
  table.add("hypot prims.hypot", hypot);
  table.add("lerp.Scalar lerp.Tensor", lerp);
}

}  // namespace ferrule::ops

#include "kernel/math_f32.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <span>

namespace ferrule::kernel::f32 {
namespace {

using enum ScalarOp;

// Printed by scripts/fit_math.py, which states what each approximates. Lowest power first.
// Relative error 9.2e-08
constexpr std::array kExp = {9.99999702e-01F, 4.99991506e-01F, 1.66676491e-01F, 4.18978259e-02F,
                             8.28956999e-03F};
// Relative error 1.4e-08
constexpr std::array kExpm1 = {4.99999970e-01F, 1.66665465e-01F, 4.16674390e-02F, 8.36625136e-03F,
                               1.38702802e-03F};
// Relative error 3.0e-08
constexpr std::array kLog = {-4.99999911e-01F, 3.33339483e-01F, -2.50017822e-01F, 1.99621513e-01F,
                             -1.65701091e-01F, 1.49169251e-01F, -1.43093601e-01F, 8.73943046e-02F};
// Relative error 4.2e-09
constexpr std::array kSin = {-1.66666538e-01F, 8.33210628e-03F, -1.95078464e-04F};
// Relative error 1.4e-10
constexpr std::array kCos = {-5.00000000e-01F, 4.16666456e-02F, -1.38872978e-03F, 2.44300882e-05F};
// Relative error 5.4e-08
constexpr std::array kErf = {1.12837911e+00F, 2.03514948e-01F, 5.32060005e-02F, 4.12006909e-03F,
                             2.36296881e-04F};
constexpr std::array kErfDenominator = {1.00000000e+00F, 5.13692081e-01F, 1.18391886e-01F,
                                        1.55383358e-02F, 1.16903044e-03F, 2.22285926e-05F,
                                        -9.69048344e-08F};
/// The end of the interval that kErf is fitted on.
constexpr double kErfLimitSquared = 14.5;

// As sums of floats, so that subtracting a multiple keeps the remainder's precision.
// NOLINTNEXTLINE(modernize-use-std-numbers)
constexpr std::array kLn2 = {6.93147182e-01F, -1.90465421e-09F};
constexpr std::array kHalfPi = {1.57079637e+00F, -4.37113883e-08F, -1.71512451e-15F};

constexpr int kFractionBits = 23;
constexpr int kExponentBias = 127;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// Adding this rounds to an integer, and leaves that integer in the low bits.
constexpr double kRounder = 3 << (kFractionBits - 1);

/// Gives a register operators, so that formulas read as formulas. Numbers take the other operand's
/// type. Each expression has at most one operand that adds instructions, since C++ leaves the order
/// of two open.
class Value {
 public:
  Value(Builder& builder, Reg reg) : builder_(&builder), reg_(reg) {}

  Reg reg() const { return reg_; }
  Value like(double number) const { return with(builder_->constant(number, reg_.type)); }
  Value apply(ScalarOp op) const { return with(builder_->apply(op, {reg_})); }
  Value apply(ScalarOp op, Value other) const {
    return with(builder_->apply(op, {reg_, other.reg_}));
  }
  Value apply(ScalarOp op, double number) const { return apply(op, like(number)); }

  Value operator+(auto other) const { return apply(Add, other); }
  Value operator-(auto other) const { return apply(Sub, other); }
  Value operator*(auto other) const { return apply(Mul, other); }
  Value operator/(auto other) const { return apply(Div, other); }
  Value operator<(auto other) const { return apply(Less, other); }
  Value operator<<(int count) const { return apply(ShiftLeft, count); }
  Value operator>>(int count) const { return apply(ShiftRight, count); }

  Value fma(Value factor, Value addend) const {
    return with(builder_->fma(reg_, factor.reg_, addend.reg_));
  }
  Value fma(double factor, Value addend) const { return fma(like(factor), addend); }
  Value clamp(double low, double high) const { return apply(Max, low).apply(Min, high); }
  Value select(Value ifTrue, Value ifFalse) const {
    return with(builder_->select(reg_, ifTrue.reg_, ifFalse.reg_));
  }

  Value bits() const { return with(builder_->bitcast(reg_, DType::I32)); }
  Value fromBits() const { return with(builder_->bitcast(reg_, DType::F32)); }
  Value toFloat() const { return with(builder_->cast(reg_, DType::F32)); }

 private:
  Value with(Reg reg) const { return {*builder_, reg}; }

  Builder* builder_;
  Reg reg_;
};

Value polynomial(Value x, std::span<const float> coefficients) {
  Value sum = x.like(coefficients.back());
  for (size_t i = coefficients.size() - 1; i-- > 0;) sum = sum.fma(x, x.like(coefficients[i]));
  return sum;
}

/// `x = n * unit + remainder`, for the nearest integer n.
struct Reduction {
  Value remainder;
  Value lowBits;  ///< an I32 that ends in the bits of `n + bias`
};

Reduction reduce(Value x, std::span<const float> unit, int bias) {
  const Value shifted = x.fma(1.0 / unit[0], x.like(kRounder + bias));
  const Value n = shifted - (kRounder + bias);
  for (const float part : unit) x = n.fma(-part, x);
  return {x, shifted.bits()};
}

/// 2^(n - 127) for the n in the low nine bits, which must be in [1, 254].
Value powerOfTwo(Value biasedExponent) { return (biasedExponent << kFractionBits).fromBits(); }

Value reducedExpm1(Value r) {
  const Value square = r * r;
  return polynomial(r, kExpm1).fma(square, r);
}

/// `scale * expm1(x)`, where `scale` is 2^exponent.
Value scaledExpm1(Value x, int exponent) {
  const auto [r, lowBits] = reduce(x, kLn2, kExponentBias + exponent);
  const Value power = powerOfTwo(lowBits);
  const Value rest = power - std::ldexp(1.0, exponent);
  return reducedExpm1(r).fma(power, rest);
}

/// `log(x) = exponent * ln 2 + ofMantissa`, for a positive finite x.
struct Logarithm {
  Value exponent;
  Value ofMantissa;

  Value natural() const { return exponent.fma(std::numbers::ln2, ofMantissa); }
};

Logarithm logOfNormal(Value x) {
  // The mantissa is taken in [sqrt(1/2), sqrt(2)), so that nothing cancels near x = 1.
  constexpr auto kRootOfHalf = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  const Value bits = x.bits();
  const Value exponent = (bits - kRootOfHalf) >> kFractionBits;
  const Value f = (bits - (exponent << kFractionBits)).fromBits() - 1;
  const Value square = f * f;
  return {exponent.toFloat(), polynomial(f, kLog).fma(square, f)};
}

Logarithm logOfPositive(Value x) {
  const Value isSubnormal = x < std::numeric_limits<float>::min();
  const auto [exponent, ofMantissa] = logOfNormal(isSubnormal.select(x * (1 << kFractionBits), x));
  return {isSubnormal.select(exponent - kFractionBits, exponent), ofMantissa};
}

/// Corrects a logarithm of `x` where x is not positive and finite.
Value withLogLimits(Value x, Value result) {
  result = (x < kInfinity).select(result, x);
  result = x.apply(Equal, 0).select(x.like(-kInfinity), result);
  return (x < 0).select(x.like(std::numeric_limits<double>::quiet_NaN()), result);
}

/// `sin(|x| + quarterTurns * pi / 2)`
Value sinOfMagnitude(Value x, int quarterTurns) {
  const auto [r, quadrant] = reduce(x.apply(Abs), kHalfPi, quarterTurns);
  const Value square = r * r;
  const Value cube = square * r;
  const Value sine = polynomial(square, kSin).fma(cube, r);
  const Value cosine = polynomial(square, kCos).fma(square, r.like(1));
  const Value bits = ((quadrant << 31) < 0).select(cosine, sine).bits();
  return bits.apply(Xor, (quadrant >> 1) << 31).fromBits();
}

}  // namespace

Reg exp(Builder& builder, Reg x) {
  // 2^n is applied in two halves, because it may be out of range when the result is not.
  const auto [r, lowBits] = reduce(Value(builder, x).clamp(-104, 89), kLn2, 2 * kExponentBias);
  const Value half = lowBits >> 1;
  const Value partial = polynomial(r, kExp).fma(r, r.like(1));
  const Value scaled = partial * powerOfTwo(half);
  return (scaled * powerOfTwo(lowBits - half)).reg();
}

Reg expOfNonPositive(Builder& builder, Reg x) {
  constexpr double kLowestWithNormalResult = -87.33654;
  const Value value(builder, x);
  const auto [r, lowBits] = reduce(value, kLn2, kExponentBias);
  const Value partial = polynomial(r, kExp).fma(r, r.like(1));
  const Value result = partial * powerOfTwo(lowBits);
  return (value < kLowestWithNormalResult).select(r.like(0), result).reg();
}

Reg expm1(Builder& builder, Reg x) {
  // Half of the result is computed, because 2^n may overflow when the result does not.
  const Value value(builder, x);
  const Value result = scaledExpm1(value.clamp(-20, 89), -1) * 2;
  return (value.apply(Abs) < 0x1p-25).select(value, result).reg();
}

Reg log(Builder& builder, Reg x) {
  const Value value(builder, x);
  return withLogLimits(value, logOfPositive(value).natural()).reg();
}

Reg log2(Builder& builder, Reg x) {
  const Value value(builder, x);
  const auto [exponent, ofMantissa] = logOfPositive(value);
  return withLogLimits(value, ofMantissa.fma(std::numbers::log2e, exponent)).reg();
}

Reg log1p(Builder& builder, Reg x) {
  const Value value(builder, x);
  const Value sum = value + 1;
  const Value lostInSum = (value - (sum - 1)) / sum;
  const Value result = logOfNormal(sum).natural() + lostInSum;
  return withLogLimits(sum, result).apply(CopySign, value).reg();
}

Reg tanh(Builder& builder, Reg x) {
  const Value value(builder, x);
  const Value e = scaledExpm1(value.apply(Abs).apply(Min, 10) * 2, 0);
  return (e / (e + 2)).apply(CopySign, value).reg();
}

Reg erf(Builder& builder, Reg x) {
  // Past the limit the quotient grows in proportion to x, so the clamp makes it exactly 1.
  const Value value(builder, x);
  const Value square = (value * value).apply(Min, kErfLimitSquared);
  const Value numerator = polynomial(square, kErf) * value;
  return (numerator / polynomial(square, kErfDenominator)).clamp(-1, 1).reg();
}

Reg sin(Builder& builder, Reg x) {
  const Value value(builder, x);
  const Value sign = value.bits().apply(And, std::numeric_limits<int32_t>::min());
  return sinOfMagnitude(value, 0).bits().apply(Xor, sign).fromBits().reg();
}

Reg cos(Builder& builder, Reg x) { return sinOfMagnitude(Value(builder, x), 1).reg(); }

}  // namespace ferrule::kernel::f32

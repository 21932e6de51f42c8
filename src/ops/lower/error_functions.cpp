// The inverse and the scaled error functions, and the normal distribution's.
#include <cmath>

#include "ops/lower/approximation.h"

namespace ferrule::ops {
namespace {

constexpr double kRootOfHalf = std::numbers::sqrt2 / 2;
constexpr Precise kInverseRootOfPi = std::numbers::inv_sqrtpi_v<Precise>;

/// `exp(x^2) * erfc(x)`, for `x >= 0`.
Precise preciseErfcx(Precise x) {
  if (x < 4) return std::exp(x * x) * std::erfc(x);
  Precise fraction = x;  // Laplace's continued fraction
  for (int level = 80; level > 0; --level) fraction = x + level / (2 * fraction);
  return kInverseRootOfPi / fraction;
}

/// `erfinv(y) / y` where `depth` is `-log(1 - y^2)`. In these terms the function is smooth.
Precise preciseInverseRatio(Precise depth) {
  const Precise y = std::sqrt(-std::expm1(-depth));
  const Precise target = -depth - std::log1p(y);
  Precise root = std::sqrt(depth);
  for (int step = 0; step < 10; ++step) {  // Newton's method on log(erfc)
    const Precise scaled = preciseErfcx(root);
    root += (std::log(scaled) - root * root - target) * scaled / (2 * kInverseRootOfPi);
  }
  return root / y;
}

Tensor inverseRatio(const Tensor& depth) {
  constexpr double kCentre = 4;
  constexpr double kDeep = 30;
  // What the smallest positive probability gives.
  const double deepest = depth.dtype() == DType::F64 ? 745 : 104;
  const auto between = [&](double low, double high) {
    return approximate(log(depth), std::log(low), std::log(high), [](Precise t) {
      return preciseInverseRatio(std::exp(t)) * std::exp(-t / 2);
    });
  };
  const Tensor tail = select(less(depth, kDeep), between(kCentre, kDeep), between(kDeep, deepest));
  return select(less(depth, kCentre), approximate(depth, 0, kCentre, preciseInverseRatio),
                select(isInfinite(depth), 1, tail) * sqrt(depth));
}

Tensor erfinv(const Tensor& y) { return y * inverseRatio(-log((1 - y) * (1 + y))); }

Tensor normalQuantile(const Tensor& p) {
  return (2 * p - 1) * std::numbers::sqrt2 * inverseRatio(-log(4 * p * (1 - p)));
}

Tensor erfcxOfMagnitude(const Tensor& x) {
  const Tensor folded = 3 / (3 + abs(x));
  return folded * approximate(folded, 0, 1, [](Precise u) { return preciseErfcx(3 / u - 3) / u; });
}

Tensor erfcx(const Tensor& x) {
  const Tensor right = erfcxOfMagnitude(x);
  return select(less(x, 0), 2 * exp(x * x) - right, right);
}

Tensor logOfNormalIntegral(const Tensor& x) {
  const Tensor t = x * kRootOfHalf;
  const Tensor scaledTail = erfcxOfMagnitude(t) / 2;
  return select(less(x, 0), log(scaledTail) - t * t,
                map(ScalarOp::Log1p, {-scaledTail * exp(-t * t)}));
}

}  // namespace

void addErrorFunctions(OperatorTable& table) {
  table.add("erfinv prims.erf_inv", ofOneOperand(erfinv));
  table.add("special_ndtri prims.ndtri", ofOneOperand(normalQuantile));
  table.add("special_erfcx prims.erfcx", ofOneOperand(erfcx));
  table.add("special_log_ndtr", ofOneOperand(logOfNormalIntegral));
}

}  // namespace ferrule::ops

// The polynomials of Chebyshev, Hermite, Laguerre and Legendre, whose degree may be a tensor.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "ops/lower/approximation.h"

namespace ferrule::ops {
namespace {

/// Recurrences are unrolled. One for a tensor of degrees runs to its limit for every element.
constexpr int kHighestFixedDegree = 512;
constexpr int kHighestVaryingDegree = 64;

/// The polynomial of degree `k + 1`, from those of degrees `k` and `k - 1`.
using Step = std::function<Tensor(int k, const Tensor& current, const Tensor& previous)>;

/// Truncated, as in eager, where x86-64 makes all that int64 cannot hold negative.
Tensor degreeOf(Call& call) {
  const Tensor n = call.operand("n");
  return select(less(abs(n), 0x1p63), map(ScalarOp::Trunc, {n}), -1);
}

/// Degrees above `highest` get the polynomial of that degree, and negative ones get 0.
Tensor recur(const Tensor& degree, int highest, const Tensor& linear, const Step& step) {
  Tensor previous = linear.full(1.0, linear.sizes());
  Tensor current = linear;
  Tensor result = select(less(degree, 0), 0, previous);
  for (int k = 1; k <= highest; ++k) {
    result = select(lessEqual(k, degree), current, result);
    previous = std::exchange(current, step(k, current, previous));
  }
  return result;
}

/// `settled` marks the elements whose result the caller has by other means.
Tensor recurWithinLimit(Call& call, const Tensor& settled, const Tensor& linear, const Step& step) {
  const Tensor degree = degreeOf(call);
  if (const std::optional<double> known = call.asNumber("n")) {
    if (!(*known <= kHighestFixedDegree)) {
      refuse("degrees above ", kHighestFixedDegree, " are not supported");
    }
    return recur(degree, static_cast<int>(std::ceil(std::max(*known, 0.0))), linear, step);
  }
  const std::string problem = concat("a degree above ", kHighestVaryingDegree,
                                     ", which is supported only as a Python number,");
  return recur(degree, kHighestVaryingDegree, linear, step)
      .check(settled | lessEqual(degree, kHighestVaryingDegree), call.failure(problem));
}

Tensor alternating(const Tensor& degree) {
  return select(equal(floor(degree / 2) * 2, degree), degree.full(1.0, {}), -1);
}

Lowering hermite(double scale) {
  return [scale](Call& call) {
    const Tensor x = call.operand("x") * scale;
    // Eager gives up where the result would overflow.
    const Tensor tooHigh = less(x.dtype() == DType::F64 ? 512 : 128, degreeOf(call));
    const auto step = [&](int k, const Tensor& current, const Tensor& previous) {
      return x * current - k * scale * previous;
    };
    return select(tooHigh, kNan, recurWithinLimit(call, tooHigh, x, step));
  };
}

Tensor laguerre(Call& call) {
  const Tensor x = call.operand("x");
  const auto step = [&](int k, const Tensor& current, const Tensor& previous) {
    return ((2 * k + (1 - x)) * current - k * previous) / (k + 1);
  };
  return recurWithinLimit(call, equal(x, 0), 1 - x, step);
}

Tensor legendre(Call& call) {
  const Tensor x = call.operand("x");
  const Tensor degree = degreeOf(call);
  const Tensor atEnd = equal(abs(x), 1) & lessEqual(0, degree);
  const auto step = [&](int k, const Tensor& current, const Tensor& previous) {
    return ((2 * k + 1) * x * current - k * previous) / (k + 1);
  };
  return select(atEnd, select(less(x, 0), alternating(degree), 1),
                recurWithinLimit(call, atEnd, x, step));
}

/// At `x = cos(t)` the polynomial of degree n is `wave((n + shift) * t) / wave(shift * t)`.
struct Chebyshev {
  char letter;
  ScalarOp wave;
  double shift;
  /// The polynomial of degree 1 is `slope * x + offset`.
  int slope;
  int offset;
};

Tensor chebyshevInside(const Chebyshev& kind, const Tensor& x, const Tensor& degree) {
  const Tensor angle = map(ScalarOp::Acos, {x});
  return map(kind.wave, {(degree + kind.shift) * angle}) / map(kind.wave, {kind.shift * angle});
}

/// For `|x| >= 1` the waves are hyperbolic.
Tensor chebyshevOutside(const Chebyshev& kind, const Tensor& x, const Tensor& degree) {
  const Tensor n = degree.cast(DType::F64);
  const Tensor t = map(ScalarOp::Acosh, {abs(x).cast(DType::F64)});
  // Mirroring exchanges the third kind and the fourth.
  const Tensor exchanged = less(x, 0) & notEqual(x.full(int64_t{kind.offset}, {}), 0);
  const Tensor isSine = kind.wave == ScalarOp::Sin ? ~exchanged : exchanged;
  const auto damped = [&](const Tensor& multiple) {
    return map(ScalarOp::Expm1, {-2 * multiple * t}) + select(isSine, t.full(0.0, {}), 2);
  };
  const Tensor ratio = select(equal(t, 0), select(isSine, (n + kind.shift) / kind.shift, 1),
                              damped(n + kind.shift) / damped(t.full(kind.shift, {})));
  const Tensor logarithm = n * t + log(ratio);
  const Tensor magnitude = select(equal(t, 0), ratio, exp(logarithm));
  // Two steps after eager's recurrence overflows, it subtracts infinities.
  const double overflow = std::log(x.dtype() == DType::F64 ? DBL_MAX : FLT_MAX);
  const Tensor sign = select(less(x, 0), alternating(n), 1);
  return select(less(logarithm - 2 * t, overflow), sign * magnitude, kNan).cast(x.dtype());
}

Lowering chebyshev(const Chebyshev& kind, bool shifted) {
  return [=](Call& call) {
    constexpr int kHighestUnrolled = 8;
    const Tensor x = shifted ? 2 * call.operand("x") - 1 : call.operand("x");
    const Tensor degree = degreeOf(call);
    const auto step = [&](int, const Tensor& current, const Tensor& previous) {
      return (x + x) * current - previous;
    };
    const Tensor low = recur(degree, kHighestUnrolled, kind.slope * x + kind.offset, step);
    if (call.asNumber("n").value_or(kInfinity) <= kHighestUnrolled) return low;
    return select(lessEqual(degree, kHighestUnrolled), low,
                  select(less(abs(x), 1), chebyshevInside(kind, x, degree),
                         chebyshevOutside(kind, x, degree)));
  };
}

}  // namespace

void addOrthogonalPolynomials(OperatorTable& table) {
  const auto add = [&](const std::string& name, const Lowering& lowering) {
    for (const char* overload : {"default", "x_scalar", "n_scalar"}) {
      table.add(concat("special_", name, '.', overload), lowering);
    }
  };
  add("hermite_polynomial_h", hermite(2));
  add("hermite_polynomial_he", hermite(1));
  add("laguerre_polynomial_l", laguerre);
  add("legendre_polynomial_p", legendre);
  using enum ScalarOp;
  for (const Chebyshev& kind : {Chebyshev{'t', Cos, 0, 1, 0}, Chebyshev{'u', Sin, 1, 2, 0},
                                Chebyshev{'v', Cos, 0.5, 2, -1}, Chebyshev{'w', Sin, 0.5, 2, 1}}) {
    add(concat("chebyshev_polynomial_", kind.letter), chebyshev(kind, /*shifted=*/false));
    add(concat("shifted_chebyshev_polynomial_", kind.letter), chebyshev(kind, /*shifted=*/true));
  }
}

}  // namespace ferrule::ops

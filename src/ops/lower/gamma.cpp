// The derivatives of the log-gamma function, Hurwitz's zeta, and the incomplete gamma functions.
#include <cmath>

#include "ops/lower/approximation.h"

namespace ferrule::ops {
namespace {

/// `B(2k) * weight(2k) / (2k)!` for `k` from 1 to `count`, where B are Bernoulli's numbers.
std::vector<Precise> bernoulliTerms(int count, const std::function<Precise(int)>& weight) {
  // The series of x/2 * coth(x/2) in x^2, whose differential equation gives a stable recurrence.
  std::vector<Precise> terms = {1.0L / 12};
  for (int k = 1; k < count; ++k) {
    Precise sum = 0;
    for (int j = 0; j < k; ++j) sum += terms[j] * terms[k - 1 - j];
    terms.push_back(-sum / (2 * k + 3));
  }
  for (int k = 0; k < count; ++k) terms[k] *= weight(2 * k + 2);
  return terms;
}

/// How far an argument is moved up before an asymptotic series takes over, and its terms there.
int asymptoticReach(const Tensor& x) { return x.dtype() == DType::F64 ? 9 : 4; }

Tensor isWhole(const Tensor& x) { return equal(floor(x), x); }

Tensor digamma(const Tensor& x) {
  const int reach = asymptoticReach(x);
  const Tensor start = select(less(x, 0), 1 - x, x);
  Tensor skipped = 1 / start;
  for (int step = 1; step < reach; ++step) skipped = skipped + 1 / (start + step);
  const Tensor far = start + reach;
  const Tensor square = 1 / (far * far);
  const auto terms = bernoulliTerms(reach, [](int k) { return std::tgamma(Precise(k)); });
  const Tensor positive = log(far) - 0.5 / far - square * polynomial(square, terms) - skipped;
  const Tensor angle = kPi * (x - map(ScalarOp::Round, {x}));
  const Tensor cotangent = map(ScalarOp::Cos, {angle}) / map(ScalarOp::Sin, {angle});
  return select(less(x, 0), select(isWhole(x), kNan, positive - kPi * cotangent), positive);
}

Tensor power(const Tensor& base, int64_t exponent) {
  if (exponent == 1) return base;
  const Tensor even = power(base * base, exponent / 2);
  return exponent % 2 == 0 ? even : even * base;
}

/// `base^-s`
using InversePower = std::function<Tensor(const Tensor& base)>;

/// The sum of `(q + k)^-s` over all `k >= 0`, for `s > 1` and `q > 0`, by Euler and Maclaurin.
Tensor zetaOfPositive(const Tensor& s, const Tensor& q, const InversePower& inversePower) {
  const int reach = asymptoticReach(q);
  Shape sizes = broadcastSizes(s.sizes(), q.sizes());
  sizes.insert(sizes.begin(), reach);
  const Tensor steps = q.index(axisVariables(sizes)[0], sizes).cast(q.dtype());
  const Tensor head = inversePower(q + steps).reduce(ScalarOp::Add, {0});

  const Tensor far = q + reach;
  const std::vector<Precise> terms = bernoulliTerms(reach, [](int) { return 1; });
  Tensor series = q.full(0.0, {});
  for (int k = reach; k > 0; --k) {
    const Tensor rising = (s + (2 * k - 1)) * (s + 2 * k) / (far * far);
    series = multiplyAdd(series, rising, static_cast<double>(terms[k - 1]));
  }
  const Tensor first = inversePower(far);
  const Tensor tail = first * (far / (s - 1) + 0.5 + series * s / far);
  // Large exponents overflow the series. Where every term is 0, that gives NaN in eager too.
  return head + select(equal(first, 0) & notEqual(head, 0), 0, tail);
}

Tensor zeta(const Tensor& s, const Tensor& q, const InversePower& inversePower) {
  const auto from = [&](const Tensor& start) { return zetaOfPositive(s, start, inversePower); };
  // The terms of negative bases mirror those from `ceil(q) - q` up to `-q`.
  const Tensor negative = lessEqual(q, 0);
  const Tensor main = from(select(negative, q - floor(q), q));
  const Tensor sign = select(isWhole(s / 2), s.full(1.0, {}), -1);
  const Tensor mirrored = main + sign * from(floor(q) + 1 - q) - sign * from(1 - q);
  const Tensor left = select(isWhole(q), kInfinity, select(isWhole(s), mirrored, kNan));
  return select(equal(s, 1), kInfinity, select(less(s, 1), kNan, select(negative, left, main)));
}

Tensor hurwitzZeta(Call& call) {
  const Tensor s = call.operand("self").cast(DType::F64);
  const auto inversePower = [&](const Tensor& base) { return map(ScalarOp::Pow, {base, -s}); };
  return zeta(s, call.operand("other").cast(DType::F64), inversePower).cast(call.dtype());
}

/// As in eager, the poles at negative integers come out as large numbers.
Tensor trigamma(const Tensor& x) {
  const Tensor reflected = less(x, 0.5);
  const Tensor sum = zetaOfPositive(x.full(2.0, {}), select(reflected, 1 - x, x),
                                    [](const Tensor& base) { return 1 / (base * base); });
  const Tensor sine = map(ScalarOp::Sin, {(kPi * x).cast(DType::F64)}).cast(x.dtype());
  return select(reflected, kPi * kPi / (sine * sine) - sum, select(less(1e17, x), 1 / x, sum));
}

Tensor polygamma(Call& call) {
  const int64_t order = call.integer("n");
  if (order < 0 || order == INT64_MAX) refuse("the order ", order, " is out of range");
  const Tensor x = call.operand("self");
  if (order < 2) return order == 0 ? digamma(x) : trigamma(x);
  const Tensor q = x.cast(DType::F64);
  const auto s = static_cast<double>(order + 1);
  const auto inversePower = [&](const Tensor& base) { return power(1 / base, order + 1); };
  const Tensor sum = zeta(q.full(s, {}), q, inversePower).cast(x.dtype());
  return sum * (order % 2 == 0 ? -std::tgamma(s) : std::tgamma(s));
}

/// `exp(y) - 1 - y`, without cancellation near 0.
Tensor expBeyondTangent(const Tensor& y) {
  const Tensor near = approximate(y, -1, 1, [](Precise v) {
    Precise sum = 1;
    for (int k = 24; k > 2; --k) sum = 1 + sum * v / k;
    return sum / 2;
  });
  return select(less(abs(y), 1), y * y * near, exp(y) - 1 - y);
}

/// `x^a * exp(-x) / gamma(a)`, in F64. For large `a`, Stirling's series cancels the large terms.
Tensor gammaDensity(const Tensor& a, const Tensor& x) {
  const int reach = asymptoticReach(a);
  const Tensor logRatio = select(less(x, a / 2), log(x / a), map(ScalarOp::Log1p, {(x - a) / a}));
  const auto terms = bernoulliTerms(reach, [](int k) { return std::tgamma(Precise(k - 1)); });
  const Tensor stirling = polynomial(1 / (a * a), terms) / a;
  const Tensor large = log(a / (2 * kPi)) / 2 - a * expBeyondTangent(logRatio) - stirling;
  return exp(select(less(a, reach), a * log(x) - x - map(ScalarOp::Lgamma, {a}), large));
}

/// The lower integral over the density, for `x < 4`.
Tensor lowerSeries(const Tensor& a, const Tensor& x) {
  Tensor sum = x.full(1.0, {});
  for (int k = 32; k > 0; --k) sum = multiplyAdd(sum, x / (a + k), 1);
  return sum / a;
}

/// The integral from `x` away from the mode, over the density. With `t = x * exp(±s)` the
/// integrand falls from 1, and the trapezoid rule on a doubly exponential scale fits every `a`.
Tensor tailIntegral(const Tensor& a, const Tensor& x) {
  const int perUnit = x.dtype() == DType::F64 ? 10 : 5;
  const Shape nodes = {7 * perUnit + perUnit / 2};
  const int rank = std::max(a.rank(), x.rank()) + 1;
  const Tensor u = x.index(axisVariables(nodes)[0], nodes).cast(x.dtype()) / perUnit - 3.6;
  const Tensor distance = exp(u - exp(-u));
  const Tensor weight = distance * (1 + exp(-u)) / perUnit;
  const Tensor slope = abs(x - a);
  const Tensor width = 1 / (slope + sqrt(x));
  const Tensor s = distance.along(0, rank) * width;
  const Tensor fall = slope * s + x * expBeyondTangent(select(less(x, a), -s, s));
  return (exp(-fall) * weight.along(0, rank)).reduce(ScalarOp::Add, {0}) * width;
}

Lowering incompleteGamma(bool upper) {
  return [upper](Call& call) {
    const Tensor a = call.operand("self");
    const Tensor x = call.operand("other");
    const Tensor wideA = a.cast(DType::F64);
    const Tensor wideX = x.cast(DType::F64);
    const Tensor isLower = less(x, maximum(a, 1));
    const Tensor ratio = select(isLower & less(x, 4), lowerSeries(wideA, wideX),
                                tailIntegral(a, x).cast(DType::F64));
    const Tensor tail = minimum(gammaDensity(wideA, wideX) * ratio, 1);
    const Tensor result = select(upper ? ~isLower : isLower, tail, 1 - tail).cast(x.dtype());

    const Tensor below = equal(x, 0) | isInfinite(a);
    const Tensor above = isInfinite(x) | (equal(a, 0) & less(0, x));
    const Tensor undefined =
        less(a, 0) | less(x, 0) | (equal(a, 0) & ~less(0, x)) | (isInfinite(a) & isInfinite(x));
    return select(undefined, kNan,
                  select(below, upper ? 1 : 0, select(above, upper ? 0 : 1, result)));
  };
}

}  // namespace

void addGammaFunctions(OperatorTable& table) {
  table.add("digamma prims.digamma", ofOneOperand(digamma));
  table.add("polygamma", polygamma);
  table.add("special_zeta special_zeta.self_scalar special_zeta.other_scalar prims.zeta",
            hurwitzZeta);
  table.add("igamma prims.igamma", incompleteGamma(/*upper=*/false));
  table.add("igammac prims.igammac", incompleteGamma(/*upper=*/true));
}

}  // namespace ferrule::ops

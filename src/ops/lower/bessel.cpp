// Bessel functions of orders 0 and 1, and Airy's. Near 0 they follow their power series. Far from
// it they are an elementary function times a correction that tends to 1.
#include <cmath>
#include <complex>

#include "ops/lower/approximation.h"

namespace ferrule::ops {
namespace {

/// The sum of `weight(k) * u^k / (k! * (k + order)!)`.
Precise ascendingSeries(int order, Precise u, const std::function<Precise(int)>& weight) {
  Precise sum = 0;
  Precise term = 1;
  for (int k = 0; k < 100; ++k) {
    sum += weight(k) * term;
    term *= u / ((k + 1) * (k + 1 + order));
  }
  return sum;
}

/// Without the factor `(x/2)^order`, this is I at `u = x^2/4` and J at `u = -x^2/4`.
Precise regularSeries(int order, Precise u) {
  return ascendingSeries(order, u, [](int) { return 1; });
}

Precise digammaAfter(int whole) {
  Precise sum = -std::numbers::egamma_v<Precise>;
  for (int k = 1; k <= whole; ++k) sum += 1.0L / k;
  return sum;
}

/// `K(z) * exp(z) * sqrt(2z / pi)`: the mean of `(1 + u / 2z)^(order - 1/2)` over a gamma
/// distribution. The substitution makes the trapezoid rule converge exponentially.
std::complex<Precise> correction(Precise order, std::complex<Precise> z) {
  std::complex<Precise> sum = 0;
  Precise weights = 0;
  for (int node = -48; node <= 42; ++node) {
    const Precise s = node / 10.0L;
    const Precise u = std::exp(s - std::exp(-s));
    const Precise weight = std::exp((order + 0.5L) * std::log(u) - u) * (1 + std::exp(-s));
    sum += weight * std::pow(1.0L + u / (2.0L * z), order - 0.5L);
    weights += weight;
  }
  return sum / weights;
}

/// The correction of a decaying function, for `x >= least`.
Tensor decayCorrection(const Tensor& x, Precise order, double least) {
  return approximate(1 / x, 0, 1 / least,
                     [=](Precise v) { return correction(order, 1 / v).real(); });
}

/// Hankel's P and Q, the correction of an oscillating function, for `x >= least`.
std::pair<Tensor, Tensor> waveCorrection(const Tensor& x, Precise order, double least) {
  const auto at = [=](Precise square) { return correction(order, {0, -1 / std::sqrt(square)}); };
  const Tensor square = 1 / (x * x);
  const double most = 1 / (least * least);
  const auto even = [&](Precise v) { return at(v).real(); };
  const auto odd = [&](Precise v) { return at(v).imag() / std::sqrt(v); };
  return {approximate(square, 0, most, even), approximate(square, 0, most, odd) / x};
}

enum class Kind : int8_t { Oscillating = -1, Modified = 1 };

/// `(x/2)^order * series(±x^2/4)`, for `|x| <= most`.
Tensor nearZero(const Tensor& x, int order, Kind kind, double most,
                const std::function<Precise(Precise)>& series) {
  const Tensor sum = approximate(x * x, 0, most * most, [&](Precise square) {
    return series(static_cast<int>(kind) * square / 4);
  });
  return order == 0 ? sum : sum * x / 2;
}

Tensor regularPart(const Tensor& x, int order, Kind kind, double most) {
  return nearZero(x, order, kind, most, [=](Precise u) { return regularSeries(order, u); });
}

/// What Y and K have in common near 0, apart from the pole of order 1.
Tensor logarithmicPart(const Tensor& x, int order, Kind kind, double most) {
  const auto weight = [=](int k) {
    return (digammaAfter(k) + digammaAfter(k + order)) / 2 + std::numbers::ln2_v<Precise>;
  };
  const auto series = [&](Precise u) { return ascendingSeries(order, u, weight); };
  const Tensor rest = nearZero(x, order, kind, most, series);
  const Tensor part = log(x) * regularPart(x, order, kind, most) - rest;
  return order == 0 ? part : select(equal(x, 0), 0, part);
}

Tensor sine(const Tensor& x) { return map(ScalarOp::Sin, {x}); }
Tensor cosine(const Tensor& x) { return map(ScalarOp::Cos, {x}); }

constexpr double kFirstWave = 5;

/// J and Y, for `x >= kFirstWave`. The phase is rounded as in eager.
std::pair<Tensor, Tensor> waves(const Tensor& x, int order) {
  const auto [p, q] = waveCorrection(x, order, kFirstWave);
  const Tensor phase = x - (2 * order + 1) * kPi / 4;
  const Tensor amplitude = std::sqrt(2 / kPi) / sqrt(x);
  return {amplitude * (p * cosine(phase) - q * sine(phase)),
          amplitude * (p * sine(phase) + q * cosine(phase))};
}

Tensor besselJ(const Tensor& x, int order) {
  const Tensor far = waves(abs(x), order).first;
  return select(less(abs(x), kFirstWave), regularPart(x, order, Kind::Oscillating, kFirstWave),
                order == 0 ? far : select(less(x, 0), -far, far));
}

Tensor besselY(const Tensor& x, int order) {
  const Tensor near = logarithmicPart(x, order, Kind::Oscillating, kFirstWave) * (2 / kPi);
  return select(less(x, kFirstWave), order == 0 ? near : near - (2 / kPi) / abs(x),
                waves(x, order).second);
}

/// `I(x) * exp(-x)`, for `x > 0`.
Precise preciseScaledI(int order, Precise x) {
  if (x < 30) return std::exp(-x) * regularSeries(order, x * x / 4) * (order == 0 ? 1 : x / 2);
  Precise sum = 0;
  Precise term = 1;
  for (int k = 1; k < 40; ++k) {  // the asymptotic series, whose terms still shrink
    sum += term;
    term *= ((2 * k - 1) * (2 * k - 1) - 4 * order * order) / (8 * k * x);
  }
  return sum / std::sqrt(2 * std::numbers::pi_v<Precise> * x);
}

Tensor scaledI(const Tensor& x, int order) {
  constexpr double kFar = 8;
  const Tensor size = abs(x);
  const Tensor near = approximate(
      size, 0, kFar, [=](Precise v) { return preciseScaledI(order, v) / (order == 0 ? 1 : v); });
  const Tensor far = approximate(1 / size, 0, 1 / kFar, [=](Precise v) {
    return preciseScaledI(order, 1 / v) / std::sqrt(v);
  });
  const Tensor result = select(less(size, kFar), order == 0 ? near : near * size, far / sqrt(size));
  return order == 0 ? result : select(less(x, 0), -result, result);
}

Tensor besselI(const Tensor& x, int order) { return exp(abs(x)) * scaledI(x, order); }

Tensor besselK(const Tensor& x, int order, bool scaled) {
  constexpr double kFar = 2;
  const Tensor part = logarithmicPart(x, order, Kind::Modified, kFar);
  const Tensor near = order == 0 ? -part : part + 1 / abs(x);
  const Tensor far = decayCorrection(x, order, kFar) * std::sqrt(kPi / 2) / sqrt(x);
  return select(less(x, kFar), scaled ? near * exp(x) : near, scaled ? far : far * exp(-x));
}

Precise preciseAiry(Precise x) {
  Precise even = 1 / (std::cbrt(9.0L) * std::tgamma(2.0L / 3));
  Precise odd = -x / (std::cbrt(3.0L) * std::tgamma(1.0L / 3));
  Precise sum = 0;
  for (int power = 3; power < 100; power += 3) {
    sum += even + odd;
    even *= x * x * x / (power * (power - 1));
    odd *= x * x * x / (power * (power + 1));
  }
  return sum;
}

Tensor airy(const Tensor& x) {
  constexpr double kLow = -3;
  constexpr double kHigh = 2;
  constexpr Precise kOrder = 1.0L / 3;
  const auto argumentAt = [](double size) { return 2 * size * std::sqrt(size) / 3; };
  const Tensor root = sqrt(abs(x));
  const Tensor argument = 2 * abs(x) * root / 3;
  const auto [p, q] = waveCorrection(argument, kOrder, argumentAt(-kLow));
  const Tensor phase = argument + kPi / 4;
  const Tensor decay = decayCorrection(argument, kOrder, argumentAt(kHigh)) * exp(-argument) / 2;
  const Tensor far = select(less(x, 0), p * sine(phase) + q * cosine(phase), decay) *
                     std::numbers::inv_sqrtpi / sqrt(root);
  return select(less(kLow, x) & less(x, kHigh), approximate(x, kLow, kHigh, preciseAiry),
                select(isInfinite(x), kNan, far));
}

Tensor sphericalJ0(const Tensor& x) {
  return select(equal(x, 0), 1, select(isInfinite(x), 0, sine(x) / x));
}

}  // namespace

void addBesselFunctions(OperatorTable& table) {
  for (const int order : {0, 1}) {
    const auto add = [&](const std::string& names, Tensor (*function)(const Tensor&, int)) {
      table.add(names, ofOneOperand([=](const Tensor& x) { return function(x, order); }));
    };
    add(concat("special_bessel_j", order, " prims.bessel_j", order), besselJ);
    add(concat("special_bessel_y", order), besselY);
    add(concat(order == 0 ? "i0" : "special_i1", " special_modified_bessel_i", order,
               " prims.bessel_i", order),
        besselI);
    add(concat("special_i", order, "e prims.bessel_i", order, "e"), scaledI);
    add(concat("special_modified_bessel_k", order),
        [](const Tensor& x, int n) { return besselK(x, n, /*scaled=*/false); });
    add(concat("special_scaled_modified_bessel_k", order),
        [](const Tensor& x, int n) { return besselK(x, n, /*scaled=*/true); });
  }
  table.add("special_airy_ai", ofOneOperand(airy));
  table.add("special_spherical_bessel_j0 prims.spherical_bessel_j0", ofOneOperand(sphericalJ0));
}

}  // namespace ferrule::ops

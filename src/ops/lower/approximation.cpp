#include "ops/lower/approximation.h"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace ferrule::ops {
namespace {

constexpr int kNodes = 48;

/// The series of the polynomial that equals the function at the Chebyshev nodes of [-1, 1].
std::vector<Precise> chebyshevSeries(const std::function<Precise(Precise)>& function) {
  std::vector<Precise> series(kNodes, 0);
  for (int node = 0; node < kNodes; ++node) {
    const Precise angle = std::numbers::pi_v<Precise> * (node + 0.5L) / kNodes;
    const Precise weight = 2 * function(std::cos(angle)) / kNodes;
    for (int degree = 0; degree < kNodes; ++degree) {
      series[degree] += weight * std::cos(degree * angle);
    }
  }
  series[0] /= 2;
  return series;
}

void dropNegligibleTerms(std::vector<Precise>& series, DType dtype) {
  const auto magnitude = [](Precise term) { return std::abs(term); };
  const Precise largest = std::ranges::max(series | std::views::transform(magnitude));
  const Precise negligible = std::ldexp(largest, dtype == DType::F64 ? -55 : -26);
  while (series.size() > 2 && magnitude(series.back()) < negligible) series.pop_back();
  FERRULE_CHECK(series.size() + 2 < kNodes, "the function is not smooth enough to fit");
}

/// Horner's rule takes half the operations of a sum of Chebyshev polynomials.
std::vector<Precise> asPowers(const std::vector<Precise>& series) {
  std::vector<Precise> powers(series.size(), 0);
  std::vector<Precise> current = powers;
  std::vector<Precise> previous = powers;
  current[0] = 1;
  previous[1] = 1;  // degree -1 equals degree 1
  for (const Precise term : series) {
    for (size_t power = 0; power < powers.size(); ++power) {
      powers[power] += term * current[power];
      previous[power] = (power > 0 ? 2 * current[power - 1] : 0) - previous[power];
    }
    std::swap(current, previous);
  }
  return powers;
}

}  // namespace

Tensor polynomial(const Tensor& x, const std::vector<Precise>& coefficients) {
  Tensor sum = x.full(static_cast<double>(coefficients.back()), x.sizes());
  for (const Precise coefficient : coefficients | std::views::reverse | std::views::drop(1)) {
    sum = multiplyAdd(sum, x, static_cast<double>(coefficient));
  }
  return sum;
}

Tensor approximate(const Tensor& x, double low, double high,
                   const std::function<Precise(Precise)>& function) {
  // Rounded as the kernel has them, so that the fit makes up for the rounding.
  if (!isFloat(x.dtype())) refuse("a result of type ", x.dtype(), " is not supported");
  const auto rounded = [&](double value) { return std::get<double>(convert(value, x.dtype())); };
  const double scale = rounded(2 / (high - low));
  const double shift = rounded((low + high) / (low - high));
  std::vector<Precise> series =
      chebyshevSeries([&](Precise node) { return function((node - shift) / scale); });
  dropNegligibleTerms(series, x.dtype());
  return polynomial(multiplyAdd(x, scale, shift), asPowers(series));
}

Lowering ofOneOperand(std::function<Tensor(const Tensor&)> function) {
  return [function = std::move(function)](Call& call) {
    return function(call.operand(call.declares("x") ? "x" : "self"));
  };
}

}  // namespace ferrule::ops

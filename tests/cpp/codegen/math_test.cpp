// The elementary functions, compiled and compared with libm in double.
#include "kernel/math.h"

#include <bit>
#include <limits>
#include <numbers>

#include "codegen/harness.h"

namespace ferrule {
namespace {

using enum ScalarOp;
using namespace harness;
using kernel::Regs;
using Limits = std::numeric_limits<float>;

/// A sweep of all bit patterns, a dense one of moderate values, and the neighbours of every edge.
std::vector<float> inputs() {
  std::vector<float> values;
  for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 65521) {
    values.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
  for (int i = -50000; i < 50000; ++i) values.push_back(static_cast<float>(i) / 9973);
  for (int i = 1; i < 22000; ++i) values.push_back(static_cast<float>(i * std::numbers::pi / 2));
  for (const float edge : {0.0F, Limits::min(), 1.0F, 87.33654F, 88.72284F, 103.97208F, 32768.0F,
                           Limits::infinity()}) {
    for (int step = -8; step <= 8; ++step) {
      const auto x = std::bit_cast<float>(std::bit_cast<uint32_t>(edge) + step);
      values.insert(values.end(), {x, -x});
    }
  }
  values.resize((values.size() / 24 + 1) * 24);
  return values;
}

/// The error in units of the last place. Zeros, infinities and NaN must be exact.
double ulps(float actual, double expected) {
  const auto rounded = static_cast<float>(expected);
  if (std::isnan(expected)) return std::isnan(actual) ? 0 : Limits::infinity();
  if (std::isnan(actual) || std::signbit(actual) != std::signbit(expected))
    return Limits::infinity();
  if (expected == 0 || std::isinf(rounded)) return actual == rounded ? 0 : Limits::infinity();
  return std::ldexp(std::abs(actual - expected), 23 - std::max(std::ilogb(expected), -126));
}

/// Checks that every width gives the same bits, and hands each result to `check`.
void sweep(const std::function<kernel::Reg(Kernel&, const Regs&)>& compute,
           const std::function<bool(float x, float y)>& check) {
  std::vector<kernel::Function> functions;
  for (const int lanes : {1, 3, 8}) functions.push_back(elementwise({DType::F32}, lanes, compute));
  std::vector<float> x = inputs();
  onEveryIsa(functions, [&](const Code& code) {
    std::vector<std::vector<float>> y(functions.size(), std::vector<float>(x.size()));
    for (size_t i = 0; i < y.size(); ++i) code.run(i, {x, y[i]}, std::ssize(x));
    for (size_t i = 0; i < x.size(); ++i) {
      ASSERT_TRUE(check(x[i], y[0][i])) << std::setprecision(9) << x[i] << " gives " << y[0][i];
      ASSERT_EQ(ulps(y[1][i], y[0][i]) + ulps(y[2][i], y[0][i]), 0) << x[i];
    }
  });
}

auto applying(ScalarOp op) {
  return [op](Kernel& k, const Regs& x) { return applyMath(k, k.context(), op, x); };
}

void expectAccuracy(ScalarOp op, double (*reference)(double), double limit) {
  sweep(applying(op), [&](float x, float y) { return ulps(y, reference(x)) <= limit; });
}

TEST(Math, Exp) { expectAccuracy(Exp, std::exp, 2.5); }
TEST(Math, Expm1) { expectAccuracy(Expm1, std::expm1, 2.5); }
TEST(Math, Log) { expectAccuracy(Log, std::log, 2); }
TEST(Math, Log1p) { expectAccuracy(Log1p, std::log1p, 2.5); }
TEST(Math, Log2) { expectAccuracy(Log2, std::log2, 2.5); }
TEST(Math, Tanh) { expectAccuracy(Tanh, std::tanh, 3); }
TEST(Math, Sin) { expectAccuracy(Sin, std::sin, 2); }
TEST(Math, Cos) { expectAccuracy(Cos, std::cos, 2); }
TEST(Math, F32ThroughLibm) { expectAccuracy(Atan, std::atan, 0.5); }

TEST(Math, Erf) {
  sweep(applying(Erf), [](float x, float y) {
    const double expected = std::erf(double{x});
    if (std::abs(x) >= 4) return y == std::copysign(1.0F, x);
    if (ulps(y, expected) <= 1) return true;
    return std::abs(y) <= 1 && std::abs(y / expected - 1) < 4e-7;
  });
}

TEST(Math, ExpOfNonPositive) {
  sweep([](Kernel& k, const Regs& x) { return expOfNonPositive(k, k.context(), x[0]); },
        [](float x, float y) {
          const double expected = std::exp(double{x});
          if (x == 0) return y == 1;
          return x > 0 || ulps(y, expected < Limits::min() ? 0 : expected) <= 2.5;
        });
}

TEST(Math, Log2OfPowersOfTwoIsExact) {
  onEveryIsa({elementwise({DType::F32}, 1, applying(Log2))}, [](const Code& code) {
    std::vector<float> x;
    for (int n = -149; n <= 127; ++n) x.push_back(std::ldexp(1.0F, n));
    std::vector<float> y(x.size());
    code.run(0, {x, y}, std::ssize(x));
    for (size_t i = 0; i < x.size(); ++i) EXPECT_EQ(y[i], std::ilogb(x[i]));
  });
}

TEST(Math, F64CallsTheRightFunctionOfLibm) {
  const double a = 0.625;
  const double b = 0.25;
  const std::vector<std::pair<ScalarOp, double>> cases = {
      {Rem, std::fmod(a, b)}, {Exp, std::exp(a)},         {Expm1, std::expm1(a)},
      {Log, std::log(a)},     {Log1p, std::log1p(a)},     {Log2, std::log2(a)},
      {Log10, std::log10(a)}, {Pow, std::pow(a, b)},      {Sin, std::sin(a)},
      {Cos, std::cos(a)},     {Tan, std::tan(a)},         {Asin, std::asin(a)},
      {Acos, std::acos(a)},   {Atan, std::atan(a)},       {Atan2, std::atan2(a, b)},
      {Sinh, std::sinh(a)},   {Cosh, std::cosh(a)},       {Tanh, std::tanh(a)},
      {Asinh, std::asinh(a)}, {Acosh, std::acosh(1 + a)}, {Atanh, std::atanh(a)},
      {Erf, std::erf(a)},     {Erfc, std::erfc(a)},       {Lgamma, std::lgamma(a)}};
  std::vector<kernel::Function> functions;
  functions.reserve(cases.size());
  for (const auto& [op, expected] : cases) {
    functions.push_back(elementwise({DType::F64}, 2, [op = op, b](Kernel& k, Regs x) {
      if (arity(op) == 2) x.push_back(k.constant(b, {DType::F64}));
      return applying(op)(k, x);
    }));
  }
  onEveryIsa(functions, [&](const Code& code) {
    for (size_t i = 0; i < cases.size(); ++i) {
      std::vector<double> x = {0.5, cases[i].first == Acosh ? 1 + a : a};
      std::vector<double> y(2);
      code.run(i, {x, y}, 2);
      EXPECT_DOUBLE_EQ(y[1], cases[i].second) << cases[i].first;
    }
  });
}

}  // namespace
}  // namespace ferrule

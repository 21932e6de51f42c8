#include "ops/complex/parts.h"

#include "support/error.h"

namespace ferrule::ops {
namespace {

/// The two columns that `pairs` was concatenated from, if it was.
std::optional<Complex> columnsOf(const Tensor& pairs) {
  const Value second = pairs.value();
  if (!second->is<prim::Scatter>() || !second->operands[0]->is<prim::Scatter>())
    return std::nullopt;
  const std::vector<Value> columns = {second->operands[0]->operands[1], second->operands[1]};
  Shape sizes = pairs.sizes();
  sizes.back() = 1;
  if (columns[0]->sizes() != sizes || columns[1]->sizes() != sizes) return std::nullopt;
  // The builder gives the same node for the same computation.
  if (pairs.builder().concatenate(columns, -1) != second) return std::nullopt;
  return Complex{pairs.with(columns[0]), pairs.with(columns[1])};
}

}  // namespace

Complex Complex::ofPairs(const Tensor& pairs) {
  FERRULE_CHECK(pairs.rank() > 0 && mayEqual(pairs.size(-1), 2), "the last size must be 2");
  const Shape sizes(pairs.sizes().begin(), pairs.sizes().end() - 1);
  const auto column = [&](const Tensor& source, int position) {
    std::vector<Expr> index = axisVariables(sizes);
    index.emplace_back(position);
    return source.view(sizes, index);
  };
  if (const auto columns = columnsOf(pairs)) {
    return {column(columns->real, 0), column(columns->imaginary, 0)};
  }
  return {column(pairs, 0), column(pairs, 1)};
}

Tensor Complex::pairs() const {
  const Shape common = broadcastSizes(real.sizes(), imaginary.sizes());
  const auto column = [&](const Tensor& part) {
    return part.broadcast(common).unsqueeze(static_cast<int>(common.size())).value();
  };
  return real.with(real.builder().concatenate({column(real), column(imaginary)}, -1));
}

Complex operator+(const Complex& a, const Complex& b) {
  return {a.real + b.real, a.imaginary + b.imaginary};
}

Complex operator*(const Complex& a, const Complex& b) {
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

/// Smith's method, which squares nothing that could overflow.
Complex operator/(const Complex& a, const Complex& b) {
  const Tensor wide = lessEqual(abs(b.imaginary), abs(b.real));
  const Tensor large = select(wide, b.real, b.imaginary);
  const Tensor small = select(wide, b.imaginary, b.real);
  const Tensor ratio = small / large;
  const Tensor scale = 1 / (large + small * ratio);
  const Tensor real = select(wide, a.real + a.imaginary * ratio, a.real * ratio + a.imaginary);
  const Tensor imaginary = select(wide, a.imaginary - a.real * ratio, a.imaginary * ratio - a.real);
  const Tensor byZero = wide & equal(large, 0);
  return {select(byZero, a.real / 0, real * scale),
          select(byZero, a.imaginary / 0, imaginary * scale)};
}

Complex fromPolar(const Tensor& magnitude, const Tensor& angle) {
  return {magnitude * map(ScalarOp::Cos, {angle}), magnitude * map(ScalarOp::Sin, {angle})};
}

}  // namespace ferrule::ops

// Complex values. The graph holds them as real tensors with a last axis of 2, called pairs.
// Lowerings compute on the two parts, and pairs that nothing else reads are never stored.
#pragma once

#include <functional>

#include "ops/tensor.h"

namespace ferrule::ops {

struct Complex {
  Tensor real;
  Tensor imaginary;

  static Complex ofReal(const Tensor& x) { return {x, x.full(0.0, x.sizes())}; }
  static Complex ofPairs(const Tensor& pairs);
  Tensor pairs() const;

  const Shape& sizes() const { return real.sizes(); }
  int rank() const { return real.rank(); }
  Complex conjugate() const { return {real, -imaginary}; }
  /// Applies a function that is linear over the reals, such as a view or a sum.
  Complex each(const std::function<Tensor(const Tensor&)>& function) const {
    return {function(real), function(imaginary)};
  }
};

Complex operator+(const Complex& a, const Complex& b);
Complex operator*(const Complex& a, const Complex& b);
Complex operator/(const Complex& a, const Complex& b);
Complex fromPolar(const Tensor& magnitude, const Tensor& angle);

}  // namespace ferrule::ops

// The weights of cubic interpolation.
#pragma once

#include "ops/tensor.h"

namespace ferrule::ops {

/// The slope at distance 1 that eager uses, except with antialiasing.
constexpr double kSharpCubic = -0.75;

/// Keys's kernel with this slope at 1, for a distance of at most 2.
inline Tensor cubicWeight(const Tensor& distance, double slope) {
  const Tensor& t = distance;
  return select(less(t, 1), ((slope + 2) * t - (slope + 3)) * t * t + 1,
                ((slope * t - 5 * slope) * t + 8 * slope) * t - 4 * slope);
}

/// The derivative of `cubicWeight` by the distance.
inline Tensor cubicWeightDerivative(const Tensor& distance, double slope) {
  const Tensor& t = distance;
  return select(less(t, 1), (3 * (slope + 2) * t - 2 * (slope + 3)) * t,
                (3 * slope * t - 10 * slope) * t + 8 * slope);
}

}  // namespace ferrule::ops

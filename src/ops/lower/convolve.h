// Convolutions, plain and transposed, and their weights' gradients, in terms of the primitives.
// Tensors have torch's order of axes.
#pragma once

#include "ops/tensor.h"

namespace ferrule::ops {

struct ConvolutionForm {
  prim::Convolution geometry;
  int64_t groups;
  bool transposed;
};

Tensor convolve(const Tensor& input, const Tensor& weight, Shape sizes, const ConvolutionForm& how);

/// The weight's gradient for a plain convolution from `input` to a result with this `gradient`.
Tensor correlate(const Tensor& input, const Tensor& gradient, const Shape& weightSizes,
                 const ConvolutionForm& how);

}  // namespace ferrule::ops

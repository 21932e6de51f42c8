// Products of floats, computed in 8 bits. The scales are ordinary nodes, so those of the weights
// are prepared once, and those of the activations fuse with their neighbours. docs/precision.md has
// the scheme.
#pragma once

#include "ops/tensor.h"

namespace ferrule::passes {

/// Deeper sums could overflow, since each four steps add up to `UINT8_MAX * 2 * kMostByteSum`.
inline constexpr int64_t kMostQuantizedDepth = 1 << 17;

/// `x` [M, K] times `weight` [K, N], with a scale for each row of `x`. `bytes` is U8 or I8.
ops::Tensor quantizedMatmul(const ops::Tensor& x, const ops::Tensor& weight, DType bytes);

/// A convolution of one group with a result of these sizes, with a scale for each image. The
/// channels are a multiple of `depthUnit`, and no padding is negative.
ops::Tensor quantizedConvolution(prim::Convolution conv, const ops::Tensor& x,
                                 const ops::Tensor& weight, const Shape& sizes, DType bytes);

/// Appends zeros along the axis, up to the depth that a product with such a right operand needs.
ops::Tensor padDepth(const ops::Tensor& x, int axis, DType right);

}  // namespace ferrule::passes

// Inside this file, tensors are [N, spatial..., channels] and weights [groups, taps..., C, O].
#include "ops/lower/convolve.h"

#include <algorithm>
#include <numeric>

namespace ferrule::ops {
namespace {

/// Each phase of a transposed convolution is a kernel of its own to compile.
constexpr int64_t kMostPhases = 64;
/// From this many pixels on, the weight's gradient is worth computing image by image.
constexpr int64_t kFewestPixelsApart = 1024;

Tensor channelsLast(const Tensor& x) { return x.moveAxis(1, x.rank() - 1); }

/// Stored with contiguous channels, so that every window on it is read where it lies.
Tensor inMemory(const Tensor& x) {
  return x.with(x.builder().add(prim::Copy{true}, {x.value()}, x.value()->type));
}

/// From [groups * O, C, taps...], or from [groups * C, O, taps...] if transposed.
Tensor arrangeWeight(const Tensor& weight, const ConvolutionForm& how) {
  Shape sizes = weight.sizes();
  sizes[0] = floorDiv(sizes[0], how.groups);
  sizes.insert(sizes.begin(), how.groups);
  std::vector<int> order = axisRange(3, weight.rank() + 1);
  order.insert(order.begin(), 0);
  order.push_back(how.transposed ? 1 : 2);
  order.push_back(how.transposed ? 2 : 1);
  return weight.reshape(sizes).permute(order);
}

/// What the windows of a result of `sizes` cover: `x` with its padding written out.
Tensor padded(const Tensor& x, const Shape& sizes, const prim::Convolution& geometry) {
  Shape covered = x.sizes();
  bool inside = true;
  for (int axis = 0; axis < x.rank() - 2; ++axis) {
    covered[axis + 1] = (sizes[axis + 1] - 1) * geometry.stride[axis] +
                        (geometry.taps[axis] - 1) * geometry.dilation[axis] + 1;
    inside = inside && geometry.padding[axis] == 0 &&
             provablyLessEqual(covered[axis + 1], x.size(axis + 1));
  }
  if (inside) return x;
  std::vector<Expr> index = axisVariables(covered);
  Expr margin = 0;
  for (int axis = 0; axis < x.rank() - 2; ++axis) {
    const Expr position = index[axis + 1] - geometry.padding[axis];
    const Expr last = x.size(axis + 1) - 1;
    index[axis + 1] = clamp(position, 0, last);
    margin = min(margin, min(position, last - position));
  }
  return select(lessEqual(0, x.index(margin, covered)), x.view(covered, index), 0);
}

/// The window of `x` at each pixel of a result of `sizes`: [N, spatial..., taps, groups, C].
Tensor windows(const Tensor& x, const Shape& sizes, const prim::Convolution& geometry,
               const Expr& groups) {
  const int spatial = x.rank() - 2;
  const Shape taps(geometry.taps.begin(), geometry.taps.end());
  Shape result(sizes.begin(), sizes.end() - 1);
  result.insert(result.end(), {product(taps), groups, floorDiv(x.size(-1), groups)});
  const std::vector<Expr> at = axisVariables(result);
  const std::vector<Expr> tap = unflatten(at[spatial + 1], taps);
  std::vector<Expr> index = {at[0]};
  for (int axis = 0; axis < spatial; ++axis) {
    index.push_back(at[axis + 1] * geometry.stride[axis] + tap[axis] * geometry.dilation[axis]);
  }
  index.push_back(at[spatial + 2] * result.back() + at.back());
  return inMemory(padded(x, sizes, geometry)).view(result, index);
}

Tensor convolvePlainly(const Tensor& x, const Tensor& weight, const Shape& sizes,
                       const prim::Convolution& geometry) {
  if (isFloat(x.dtype())) {
    return x.with(x.builder().add(geometry, {x.value(), weight.value()}, {x.dtype(), sizes}));
  }
  const Tensor left = windows(x, sizes, geometry, weight.size(0));
  const Tensor right =
      weight.reshape({weight.size(0), left.size(-3), weight.size(-2), weight.size(-1)});
  const Tensor products = left.unsqueeze(left.rank()) * right.moveAxis(0, 1);
  return products.reduce(ScalarOp::Add, {-4, -2}).reshape(sizes);
}

/// A transposed convolution is a plain one of stride 1 over the input with zeros between its
/// elements.
Tensor convolveSpreadOut(const Tensor& x, const Tensor& weight, const Shape& sizes,
                         const prim::Convolution& whole) {
  prim::Convolution geometry = whole;
  const int spatial = x.rank() - 2;
  Shape spread = x.sizes();
  std::vector<Expr> index = axisVariables(spread);
  for (int axis = 0; axis < spatial; ++axis) {
    spread[axis + 1] = spread[axis + 1] * geometry.stride[axis];
    index[axis + 1] = index[axis + 1] * geometry.stride[axis];
    geometry.padding[axis] =
        geometry.dilation[axis] * (geometry.taps[axis] - 1) - geometry.padding[axis];
    geometry.stride[axis] = 1;
  }
  return convolvePlainly(x.full(0.0, spread).insert(x, index),
                         weight.flip(axisRange(1, spatial + 1)), sizes, geometry);
}

/// The pixels of a transposed convolution's result whose positions leave the same remainders by the
/// strides. They use the same taps, and so are a plain convolution of stride 1.
struct Phase {
  prim::Convolution geometry;
  Shape sizes;
  std::vector<Expr> place;  ///< of each element in the whole result
  Tensor weight;
};

/// Null if no tap reaches the phase.
std::optional<Phase> findPhase(const Tensor& weight, const Shape& sizes,
                               const prim::Convolution& whole,
                               const std::vector<Expr>& remainders) {
  Phase phase{whole, sizes, axisVariables(sizes), weight};
  for (int axis = 0; axis < std::ssize(remainders); ++axis) {
    const int64_t remainder = remainders[axis].offset();
    const int64_t stride = whole.stride[axis];
    const auto reach = [&](int64_t tap) {
      return tap * whole.dilation[axis] - whole.padding[axis] - remainder;
    };
    int64_t last = whole.taps[axis] - 1;
    while (last >= 0 && reach(last) % stride != 0) --last;
    if (last < 0) return std::nullopt;
    const int64_t common = std::gcd(stride, whole.dilation[axis]);
    const int64_t step = stride / common;
    const int64_t taps = last / step + 1;
    phase.geometry.taps[axis] = taps;
    phase.geometry.stride[axis] = 1;
    phase.geometry.padding[axis] = reach(last) / stride;
    phase.geometry.dilation[axis] = whole.dilation[axis] / common;
    phase.weight =
        weight.with(weight.builder().slice(phase.weight.value(), axis + 1, last, taps, -step));
    phase.sizes[axis + 1] = ceilDiv(sizes[axis + 1] - remainder, stride);
    phase.place[axis + 1] = Expr::variable(axis + 1, phase.sizes[axis + 1]) * stride + remainder;
  }
  return phase;
}

Tensor convolveTransposed(const Tensor& x, const Tensor& weight, const Shape& sizes,
                          const prim::Convolution& geometry) {
  const Shape strides(geometry.stride.begin(), geometry.stride.end());
  const int64_t count = product(strides).offset();
  if (count > kMostPhases) return convolveSpreadOut(x, weight, sizes, geometry);
  std::vector<Phase> phases;
  for (int64_t number = 0; number < count; ++number) {
    auto phase = findPhase(weight, sizes, geometry, unflatten(number, strides));
    if (phase) phases.push_back(std::move(*phase));
  }
  Tensor result = std::ssize(phases) < count ? x.full(0.0, sizes)
                                             : x.with(x.builder().undefined(x.dtype(), sizes));
  for (const Phase& phase : phases) {
    result =
        result.insert(convolvePlainly(x, phase.weight, phase.sizes, phase.geometry), phase.place);
  }
  return result;
}

/// [groups, O, taps, C] from `windows` and the gradient [N, spatial..., groups * O].
Tensor sumOverPixels(const Tensor& windows, const Tensor& gradient) {
  const Expr& taps = windows.size(-3);
  const Expr& groups = windows.size(-2);
  const Expr& channels = windows.size(-1);
  const Expr features = floorDiv(gradient.size(-1), groups);
  Shape pixels(gradient.sizes().begin(), gradient.sizes().end() - 1);
  if (channels == 1 && groups != 1) {
    const std::vector<int> axes = axisRange(0, gradient.rank() - 1);
    pixels.insert(pixels.end(), {1, groups, features});
    return (windows * gradient.reshape(pixels)).reduce(ScalarOp::Add, axes).moveAxis(0, 2);
  }
  // A small weight gives few tasks. Images apart give more, if their sums are smaller than they.
  const Expr perImage = product({pixels.begin() + 1, pixels.end()});
  const bool apart = perImage.hint() >= std::max(kFewestPixelsApart, (taps * features).hint());
  const Expr parts = apart ? pixels[0] : 1;
  const Expr depth = apart ? perImage : product(pixels);
  const Tensor left =
      inMemory(gradient).reshape({parts, depth, groups, features}).permute({0, 2, 3, 1});
  const Tensor right = windows.reshape({parts, depth, taps, groups, channels})
                           .moveAxis(3, 1)
                           .reshape({parts, groups, depth, taps * channels});
  return left.with(left.builder().matmul(left.value(), right.value())).reduce(ScalarOp::Add, {0});
}

}  // namespace

Tensor convolve(const Tensor& input, const Tensor& weight, Shape sizes,
                const ConvolutionForm& how) {
  std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  const auto method = how.transposed ? convolveTransposed : convolvePlainly;
  return method(channelsLast(input), arrangeWeight(weight, how), sizes, how.geometry)
      .moveAxis(input.rank() - 1, 1);
}

Tensor correlate(const Tensor& input, const Tensor& gradient, const Shape& weightSizes,
                 const ConvolutionForm& how) {
  const Tensor y = channelsLast(gradient);
  Shape sizes = weightSizes;
  std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  return sumOverPixels(windows(channelsLast(input), y.sizes(), how.geometry, how.groups), y)
      .reshape(sizes)
      .moveAxis(input.rank() - 1, 1);
}

}  // namespace ferrule::ops

// Convolutions, plain and transposed, in terms of the channels-last primitive.
#include <algorithm>

#include "ops/table.h"

namespace ferrule::ops {
namespace {

prim::Convolution readGeometry(Call& call, const Tensor& weight, bool namedPadding) {
  const int spatial = weight.rank() - 2;
  prim::Convolution geometry;
  for (int axis = 0; axis < spatial; ++axis) {
    geometry.taps.push_back(fixed(weight.size(axis + 2), "the kernel's size"));
  }
  geometry.stride = call.perAxis("stride", spatial, 1);
  geometry.dilation = call.perAxis("dilation", spatial, 1);
  if (!namedPadding) {
    geometry.padding = call.perAxis("padding", spatial, 0);
    return geometry;
  }
  const bool same = call.text("padding") == "same";
  call.require(same || call.text("padding") == "valid", "padding must be same or valid");
  for (int axis = 0; axis < spatial; ++axis) {
    geometry.padding.push_back(same ? geometry.dilation[axis] * (geometry.taps[axis] - 1) / 2 : 0);
  }
  return geometry;
}

struct Parameters {
  prim::Convolution geometry;
  int64_t groups;
  bool transposed;
};

Parameters readParameters(Call& call, const Tensor& weight, bool namedPadding) {
  call.ignore({"benchmark", "deterministic", "cudnn_enabled", "allow_tf32"});  // for CUDA only
  call.ignore({"output_padding"});  // it only decides the result's sizes
  if (!isFloat(weight.dtype())) refuse(weight.dtype(), " convolution is not supported");
  call.require(weight.rank() >= 3 && call.integer("groups") > 0, "a malformed weight or groups");
  return {readGeometry(call, weight, namedPadding), call.integer("groups"),
          call.has("transposed") && call.flag("transposed")};
}

/// From [groups * O, C, taps...], or [groups * C, O, taps...] if transposed, to
/// [groups, taps..., C, O].
Tensor arrangeWeight(const Tensor& weight, int64_t groups, bool transposed) {
  Shape sizes = weight.sizes();
  sizes[0] = floorDiv(sizes[0], groups);
  sizes.insert(sizes.begin(), groups);
  const Tensor grouped = weight.reshape(sizes);
  const std::vector<int> taps = axisRange(3, grouped.rank());
  std::vector<int> order = taps;
  order.insert(order.begin(), 0);
  order.push_back(transposed ? 1 : 2);
  order.push_back(transposed ? 2 : 1);
  return (transposed ? grouped.flip(taps) : grouped).permute(order);
}

/// A transposed convolution is a plain one of stride 1 over the input with zeros between its
/// elements. Returns that input, channels last like `x`, and changes `geometry` to match.
Tensor spreadOut(const Tensor& x, prim::Convolution& geometry) {
  const int spatial = x.rank() - 2;
  Shape sizes = x.sizes();
  std::vector<Expr> index = axisVariables(sizes);
  for (int axis = 0; axis < spatial; ++axis) {
    sizes[axis + 1] = sizes[axis + 1] * geometry.stride[axis];
    index[axis + 1] = index[axis + 1] * geometry.stride[axis];
  }
  Tensor spread = x.full(0.0, sizes).insert(x, index);
  for (int axis = 0; axis < spatial; ++axis) {
    const int64_t padding =
        geometry.dilation[axis] * (geometry.taps[axis] - 1) - geometry.padding[axis];
    if (padding < 0) spread = spread.slice(axis + 1, -padding, max(sizes[axis + 1] + padding, 0));
    geometry.padding[axis] = std::max<int64_t>(padding, 0);
    geometry.stride[axis] = 1;
  }
  return spread;
}

/// Takes and gives torch's order of axes.
Tensor convolve(const Tensor& input, const Tensor& weight, Shape sizes, Parameters how) {
  const int last = input.rank() - 1;
  Tensor x = input.moveAxis(1, last);
  if (how.transposed) x = spreadOut(x, how.geometry);
  std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  const Tensor arranged = arrangeWeight(weight, how.groups, how.transposed);
  const Value y = x.builder().add(how.geometry, {x.value(), arranged.value()}, {x.dtype(), sizes});
  return x.with(y).moveAxis(last, 1);
}

Lowering convolution(bool namedPadding) {
  return [namedPadding](Call& call) {
    Tensor input = call.operand("input");
    const Tensor weight = call.operand("weight");
    const Parameters how = readParameters(call, weight, namedPadding);
    Shape sizes = call.sizes();
    if (input.rank() < weight.rank()) {
      input = input.unsqueeze(0);
      sizes.insert(sizes.begin(), 1);
    }
    call.require(input.rank() == weight.rank() && std::ssize(sizes) == weight.rank(),
                 "the input, the weight and the result differ in rank");
    Tensor y = convolve(input, weight, sizes, how);
    if (call.has("bias")) y = y + call.operand("bias").along(1, y.rank());
    return y.reshape(call.sizes());
  };
}

/// The window of `x` [N, channels, spatial...] at each position of a result of `sizes`, as
/// [channels, taps..., N, spatial...].
Tensor patches(const Tensor& x, const Shape& sizes, const prim::Convolution& geometry) {
  const int spatial = x.rank() - 2;
  Shape result = {x.size(1)};
  result.insert(result.end(), geometry.taps.begin(), geometry.taps.end());
  result.push_back(x.size(0));
  result.insert(result.end(), sizes.begin() + 2, sizes.end());
  const std::vector<Expr> at = axisVariables(result);
  std::vector<Expr> index = {at[spatial + 1], at[0]};
  Expr margin = 0;
  for (int axis = 0; axis < spatial; ++axis) {
    const Expr position = at[spatial + 2 + axis] * geometry.stride[axis] +
                          at[1 + axis] * geometry.dilation[axis] - geometry.padding[axis];
    const Expr last = x.size(axis + 2) - 1;
    index.push_back(clamp(position, 0, last));
    margin = min(margin, min(position, last - position));
  }
  return select(lessEqual(0, x.index(margin, result)), x.view(result, index), 0);
}

/// The weight's gradient for a plain convolution from `x` to something whose gradient is `y`.
Tensor correlate(const Tensor& x, const Tensor& y, const Shape& weightSizes,
                 const Parameters& how) {
  const Tensor windows = patches(x, y.sizes(), how.geometry);
  const Expr positions = y.size(0) * product({y.sizes().begin() + 2, y.sizes().end()});
  const Expr perFeature = product({weightSizes.begin() + 1, weightSizes.end()});
  const Tensor left =
      y.moveAxis(1, 0).reshape({how.groups, floorDiv(y.size(1), how.groups), positions});
  const Tensor right = windows.reshape({how.groups, perFeature, positions}).permute({0, 2, 1});
  return x.with(x.builder().matmul(left.value(), right.value())).reshape(weightSizes);
}

Results convolutionGradients(Call& call) {
  call.ignore({"bias_sizes", "output_mask"});
  const Tensor input = call.tensor("input").widen();
  const Tensor weight = call.tensor("weight").widen();
  const Tensor gradient = call.tensor("grad_output").widen();
  call.require(input.rank() == weight.rank() && gradient.rank() == weight.rank(),
               "the input, the weight and the gradient differ in rank");
  Parameters how = readParameters(call, weight, /*namedPadding=*/false);
  const Tensor ofWeight = how.transposed ? correlate(gradient, input, weight.sizes(), how)
                                         : correlate(input, gradient, weight.sizes(), how);
  how.transposed = !how.transposed;
  std::vector<int> others = axisRange(0, gradient.rank());
  others.erase(others.begin() + 1);
  return {convolve(gradient, weight, input.sizes(), how), ofWeight,
          gradient.reduce(ScalarOp::Add, others)};
}

}  // namespace

void addConvolutions(OperatorTable& table) {
  table.add("convolution _convolution conv1d conv2d conv3d", convolution(/*namedPadding=*/false));
  table.add("conv1d.padding conv2d.padding conv3d.padding", convolution(/*namedPadding=*/true));
  table.add("convolution_backward", convolutionGradients);
}

}  // namespace ferrule::ops

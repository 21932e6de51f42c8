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
Tensor spreadOut(Call& call, const Tensor& x, prim::Convolution& geometry) {
  const int spatial = x.rank() - 2;
  const std::vector<int64_t> extra = call.perAxis("output_padding", spatial, 0);
  Shape sizes = x.sizes();
  std::vector<Expr> index = axisVariables(sizes);
  for (int axis = 0; axis < spatial; ++axis) {
    sizes[axis + 1] = (sizes[axis + 1] - 1) * geometry.stride[axis] + 1 + extra[axis];
    index[axis + 1] = index[axis + 1] * geometry.stride[axis];
  }
  Tensor spread = sizes == x.sizes() ? x : x.full(0.0, sizes).insert(x, index);
  for (int axis = 0; axis < spatial; ++axis) {
    const int64_t padding =
        geometry.dilation[axis] * (geometry.taps[axis] - 1) - geometry.padding[axis];
    if (padding < 0) spread = spread.slice(axis + 1, -padding, sizes[axis + 1] + padding);
    geometry.padding[axis] = std::max<int64_t>(padding, 0);
    geometry.stride[axis] = 1;
  }
  return spread;
}

Tensor convolve(Call& call, bool namedPadding) {
  call.ignore({"benchmark", "deterministic", "cudnn_enabled", "allow_tf32"});  // for CUDA only
  if (!isFloat(call.dtype())) refuse(call.dtype(), " convolution is not supported");
  const Tensor input = call.operand("input");
  const Tensor weight = call.operand("weight");
  const int64_t groups = call.integer("groups");
  const bool transposed = call.has("transposed") && call.flag("transposed");
  const bool batched = input.rank() == weight.rank();
  call.require(weight.rank() >= 3 && groups > 0 && call.rank() == input.rank() &&
                   (batched || input.rank() + 1 == weight.rank()),
               "the ranks of the input, the weight and the result do not match");
  const int last = weight.rank() - 1;

  prim::Convolution geometry = readGeometry(call, weight, namedPadding);
  Tensor x = (batched ? input : input.unsqueeze(0)).moveAxis(1, last);
  if (transposed) x = spreadOut(call, x, geometry);
  call.ignore({"output_padding"});  // it means nothing unless transposed

  Shape sizes = call.sizes();
  if (!batched) sizes.insert(sizes.begin(), 1);
  std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  const Tensor arranged = arrangeWeight(weight, groups, transposed);
  Tensor y =
      x.with(call.builder().add(geometry, {x.value(), arranged.value()}, {x.dtype(), sizes}));
  if (call.has("bias")) y = y + call.operand("bias");
  return y.moveAxis(last, 1).reshape(call.sizes());
}

}  // namespace

void addConvolutions(OperatorTable& table) {
  table.add("convolution _convolution conv1d conv2d conv3d",
            [](Call& call) { return convolve(call, /*namedPadding=*/false); });
  table.add("conv1d.padding conv2d.padding conv3d.padding",
            [](Call& call) { return convolve(call, /*namedPadding=*/true); });
}

}  // namespace ferrule::ops

// The convolution operators and their gradients.
#include "ops/lower/convolve.h"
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

ConvolutionForm readForm(Call& call, const Tensor& weight, bool namedPadding) {
  call.ignore({"benchmark", "deterministic", "cudnn_enabled", "allow_tf32"});  // for CUDA only
  call.ignore({"output_padding"});  // it only decides the result's sizes
  call.require(weight.dtype() != DType::Bool, "the operands must be numbers");
  call.require(weight.rank() >= 3 && call.integer("groups") > 0, "a malformed weight or groups");
  if (weight.size(1) == 0) refuse("a weight without channels is not supported");
  return {readGeometry(call, weight, namedPadding), call.integer("groups"),
          call.has("transposed") && call.flag("transposed")};
}

Lowering convolution(bool namedPadding) {
  return [namedPadding](Call& call) {
    Tensor input = call.operand("input");
    const Tensor weight = call.operand("weight");
    const ConvolutionForm how = readForm(call, weight, namedPadding);
    Shape sizes = call.sizes();
    if (input.rank() < weight.rank()) {
      input = input.unsqueeze(0);
      sizes.insert(sizes.begin(), 1);
    }
    call.require(input.rank() == weight.rank() && std::ssize(sizes) == weight.rank(),
                 "the input, the weight and the result differ in rank");
    for (int axis = 2; axis < input.rank(); ++axis) {
      call.requireLessEqual(min(input.size(0), 1), input.size(axis), "an image has no pixels");
    }
    Tensor y = convolve(input, weight, sizes, how);
    if (call.has("bias")) y = y + call.operand("bias").along(1, y.rank());
    return y.reshape(call.sizes());
  };
}

Results convolutionGradients(Call& call) {
  call.ignore({"bias_sizes", "output_mask"});
  const Tensor input = call.tensor("input").widen();
  const Tensor weight = call.tensor("weight").widen();
  const Tensor gradient = call.tensor("grad_output").widen();
  call.require(input.rank() == weight.rank() && gradient.rank() == weight.rank(),
               "the input, the weight and the gradient differ in rank");
  ConvolutionForm how = readForm(call, weight, /*namedPadding=*/false);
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

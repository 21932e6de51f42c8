// Gradients that have no exact or fast decomposition. Those of convolution, attention and pooling
// are beside their operators.
#include <cmath>

#include "ops/lower/positions.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// The operands of a norm's gradient may mix a half type with F32.
Tensor widened(Call& call, Call::Name name, const Tensor& like) {
  return call.tensor(name, like.dtype());
}

/// The gradient of `normal = (x - mean) * scale`, whose statistics are taken over the axes.
Tensor throughStatistics(const Tensor& gradient, const Tensor& normal, const Tensor& scale,
                         const std::vector<int>& axes) {
  return (gradient - gradient.mean(axes) - normal * (gradient * normal).mean(axes)) * scale;
}

/// Each result is computed in the input's dtype, and may be declared in another.
Results declared(Call& call, std::vector<Tensor> results) {
  call.ignore({"output_mask"});
  for (size_t i = 0; i < results.size(); ++i) {
    if (call.isUsed(i)) results[i] = results[i].reshape(call.sizes(i)).cast(call.dtype(i));
  }
  return results;
}

Results layerNormGradients(Call& call) {
  call.ignore({"bias"});
  const Tensor x = call.tensor("input").widen();
  const int outer = x.rank() - static_cast<int>(call.sizeList("normalized_shape").size());
  call.require(outer >= 0, "normalized_shape has more axes than the input");
  Shape perRow(x.sizes().begin(), x.sizes().begin() + outer);
  perRow.resize(x.rank(), 1);
  const Tensor gradient = widened(call, "grad_out", x);
  const Tensor scale = widened(call, "rstd", x).reshape(perRow);
  const Tensor normal = (x - widened(call, "mean", x).reshape(perRow)) * scale;
  const Tensor weighted = call.has("weight") ? gradient * widened(call, "weight", x) : gradient;
  return declared(call, {throughStatistics(weighted, normal, scale, axisRange(outer, x.rank())),
                         (gradient * normal).reduce(ScalarOp::Add, axisRange(0, outer)),
                         gradient.reduce(ScalarOp::Add, axisRange(0, outer))});
}

Results groupNormGradients(Call& call) {
  call.ignore({"N", "C", "HxW"});
  const Tensor input = call.tensor("input").widen();
  const int64_t groups = call.integer("group");
  call.require(groups > 0 && input.rank() >= 2, "the input has no groups of channels");
  const Shape sizes = {input.size(0), groups, floorDiv(input.size(1), groups),
                       product({input.sizes().begin() + 2, input.sizes().end()})};
  const Shape perGroup = {sizes[0], groups, 1, 1};
  const Tensor x = input.reshape(sizes);
  const Tensor gradient = widened(call, "grad_out", x).reshape(sizes);
  const Tensor scale = widened(call, "rstd", x).reshape(perGroup);
  const Tensor normal = (x - widened(call, "mean", x).reshape(perGroup)) * scale;
  const Tensor weight = call.has("weight")
                            ? widened(call, "weight", x).reshape({groups, sizes[2], 1})
                            : x.full(1.0, {});
  return declared(call, {throughStatistics(gradient * weight, normal, scale, {2, 3}),
                         (gradient * normal).reduce(ScalarOp::Add, {0, 3}),
                         gradient.reduce(ScalarOp::Add, {0, 3})});
}

/// The sums for the weight and the bias also serve the input, and nothing of its size is stored.
Results batchNormGradients(Call& call) {
  call.ignore({"running_mean", "running_var", "save_mean", "save_invstd", "eps"});  // by mode
  const Tensor x = call.tensor("input").widen();
  call.require(x.rank() >= 2, "the input has no channels");
  const auto perChannel = [&](Call::Name name) {
    return widened(call, name, x).along(1, x.rank());
  };
  const bool training = call.flag("train");
  const Tensor mean = perChannel(training ? "save_mean" : "running_mean");
  const Tensor scale = training ? perChannel("save_invstd")
                                : 1 / sqrt(perChannel("running_var") + call.number("eps"));
  std::vector<int> axes = axisRange(0, x.rank());
  axes.erase(axes.begin() + 1);
  Tensor gradient = widened(call, "grad_out", x);
  const Tensor ofBias = gradient.reduceKeeping(ScalarOp::Add, axes);
  const Tensor ofWeight = (gradient * (x - mean)).reduceKeeping(ScalarOp::Add, axes) * scale;
  if (training) {
    const Tensor count = x.count(axes);
    gradient = multiplyAdd(mean - x, ofWeight * scale / count, gradient - ofBias / count);
  }
  return declared(call, {gradient * (call.has("weight") ? scale * perChannel("weight") : scale),
                         ofWeight, ofBias});
}

/// A comparison with the target in place of a scatter, so that it fuses into the softmax's
/// gradient.
Tensor likelihoodGradient(Call& call) {
  constexpr int64_t kMean = 1;
  call.ignore({"self", "total_weight"});
  call.require(call.rank() > 0, "the result has no classes");
  const int axis = call.rank() == 1 ? 0 : 1;
  Shape perSample = call.sizes();
  perSample[axis] = 1;
  const Tensor given = call.tensor("target", DType::I64).reshape(perSample);
  const Tensor counts = notEqual(given, call.tensor("ignore_index", DType::I64));
  const Tensor target = checkedIndex(call, select(counts, given, 0), call.sizes()[axis]);
  Tensor slope = -call.operand("grad_output");
  slope = slope.reshape(product(slope.sizes()) == 1 ? Shape() : perSample);
  if (call.integer("reduction") == kMean) slope = slope / call.operand("total_weight");
  if (call.has("weight")) slope = slope * take(call.operand("weight").flatten(), 0, target);
  const Tensor classes = target.broadcast(call.sizes()).positions(axis);
  return select(equal(classes, target), select(counts, slope, 0), 0);
}

/// Of `g * v / |v|`, with the norm over every axis but `dim`.
Results weightNormBackward(Call& call) {
  const Tensor gradient = call.operand("grad_w");
  const Tensor direction = call.operand("saved_v");
  const Tensor norms = call.coefficient("saved_norms");
  std::vector<int> axes = axisRange(0, direction.rank());
  std::erase(axes, call.axis("dim", direction.rank()));
  const Tensor along = (gradient * direction).reduceKeeping(ScalarOp::Add, axes) / norms;
  return {call.operand("saved_g") / norms * (gradient - direction * (along / norms)), along};
}

/// Older versions of torch have the shorter name.
Call::Name incoming(Call& call) { return call.declares("grad") ? "grad" : "grad_output"; }

/// The gradient of some rows, given their differences from each of some others, their distances
/// from those, and the gradient of the distances.
Tensor throughDistances(const Tensor& difference, double order, const Tensor& distances,
                        const Tensor& gradient) {
  const Tensor distance = distances.unsqueeze(distances.rank());
  const Tensor sign = select(less(0, difference), 1, select(less(difference, 0), -1, difference));
  const Tensor slope = [&] {
    if (order == 1) return sign;
    if (order == 2) return select(equal(distance, 0), 0, difference / distance);
    if (std::isinf(order)) {
      const Tensor gap = abs(distance - abs(difference));
      return sign * select(less(0, gap), 0, gap + 1);  // which keeps a NaN
    }
    const Tensor power = map(ScalarOp::Pow, {abs(difference) / distance, order - 1});
    return select(equal(distance, 0) | equal(difference, 0), 0, sign * power);
  }();
  const Tensor terms = slope * gradient.unsqueeze(gradient.rank());
  return terms.reduce(ScalarOp::Add, {terms.rank() - 2});
}

Tensor crossDistanceGradient(Call& call) {
  const Tensor a = call.operand("x1");
  const Tensor distances = call.operand("cdist");
  const double order = call.number("p");
  const Tensor b = call.operand("x2");
  const Tensor difference = a.unsqueeze(a.rank() - 1) - b.unsqueeze(b.rank() - 2);
  const Tensor result =
      throughDistances(difference, order, distances, call.operand(incoming(call)));
  return order == 0 || distances.isEmpty() ? a.full(0.0, call.sizes()) : result;
}

/// The distances are listed row by row, from above the diagonal of their matrix.
Tensor ownDistanceGradient(Call& call) {
  const Tensor x = call.operand("self");
  const double order = call.number("p");
  const Tensor pairs = x.full(0.0, {x.size(0), x.size(0)});
  const Tensor row = minimum(pairs.positions(0), pairs.positions(1));
  const Tensor column = maximum(pairs.positions(0), pairs.positions(1));
  const Tensor place = row * x.index(x.size(0), {}) + column - (row + 1) * (row + 2) / 2;
  const auto square = [&](Call::Name name) {
    return select(equal(row, column), 0, take(call.operand(name), 0, place));
  };
  const Tensor difference = select(equal(row, column).unsqueeze(2), 0, x.unsqueeze(1) - x);
  const Tensor result =
      throughDistances(difference, order, square("pdist"), square(incoming(call)));
  return order == 0 ? x.full(0.0, x.sizes()) : result;
}

}  // namespace

void addBackward(OperatorTable& table) {
  table.add("_weight_norm_interface_backward", weightNormBackward);
  table.add("native_layer_norm_backward", layerNormGradients);
  table.add("native_group_norm_backward", groupNormGradients);
  table.add("native_batch_norm_backward", batchNormGradients);
  table.add("_cdist_backward", crossDistanceGradient);
  table.add("_pdist_backward", ownDistanceGradient);
  table.add("nll_loss_backward nll_loss2d_backward", likelihoodGradient);
}

}  // namespace ferrule::ops

// Layer, RMS, group and batch normalisation.
#include <limits>

#include "ops/table.h"

namespace ferrule::ops {
namespace {

struct Statistics {
  Tensor mean;
  Tensor inverseDeviation;
};

Tensor inverseDeviation(Call& call, const Tensor& variance) {
  return 1 / sqrt(variance + call.number("eps"));
}

/// Two passes, since the mean of the squares cancels badly. The axes stay with size 1.
Statistics measure(Call& call, const Tensor& x, const std::vector<int>& axes) {
  const Tensor mean = x.mean(axes);
  const Tensor centred = x - mean;
  return {mean, inverseDeviation(call, (centred * centred).mean(axes))};
}

/// Applies the optional `weight` and `bias`, reshaped to `sizes`.
Tensor affine(Call& call, const Tensor& x, const Shape& sizes) {
  const auto parameter = [&](Call::Name name) { return call.coefficient(name).reshape(sizes); };
  if (!call.has("weight")) return call.has("bias") ? x + parameter("bias") : x;
  if (!call.has("bias")) return x * parameter("weight");
  return multiplyAdd(x, parameter("weight"), parameter("bias"));
}

/// The result, followed by the statistics if the overload returns them.
Results withStatistics(Call& call, const Tensor& result, const Statistics& statistics) {
  if (call.resultCount() < 3) return result;
  const auto declared = [&](const Tensor& value, size_t position) {
    const bool wanted = call.isUsed(position) && product(call.sizes(position)) != 0;
    return wanted ? value.reshape(call.sizes(position)).cast(call.dtype(position)) : value;
  };
  return {result, declared(statistics.mean, 1), declared(statistics.inverseDeviation, 2)};
}

std::vector<int> normalizedAxes(Call& call, const Tensor& x) {
  const auto count = static_cast<int>(call.sizeList("normalized_shape").size());
  call.require(count <= x.rank(), "normalized_shape has more axes than the input");
  return axisRange(x.rank() - count, x.rank());
}

Results layerNorm(Call& call) {
  call.ignore({"cudnn_enable"});
  const Tensor x = call.operand("input");
  const std::vector<int> axes = normalizedAxes(call, x);
  const Statistics statistics = measure(call, x, axes);
  const Tensor normal = (x - statistics.mean) * statistics.inverseDeviation;
  const Shape row(x.sizes().end() - std::ssize(axes), x.sizes().end());
  return withStatistics(call, affine(call, normal, row), statistics);
}

Results rmsNorm(Call& call) {
  const Tensor x = call.operand("input");
  const std::vector<int> axes = normalizedAxes(call, x);
  const double machineEpsilon = x.dtype() == DType::F64 ? std::numeric_limits<double>::epsilon()
                                                        : std::numeric_limits<float>::epsilon();
  const double epsilon = call.has("eps") ? call.number("eps") : machineEpsilon;
  const Tensor scale = 1 / sqrt((x * x).mean(axes) + epsilon);
  const Shape row(x.sizes().end() - std::ssize(axes), x.sizes().end());
  return {affine(call, x * scale, row), scale};
}

Results groupNorm(Call& call) {
  call.ignore({"cudnn_enabled", "N", "C", "HxW"});
  const Tensor x = call.operand("input");
  const int64_t groups = call.integer(call.declares("group") ? "group" : "num_groups");
  call.require(groups > 0 && x.rank() >= 2, "the input has no groups of channels");
  Shape grouped = x.sizes();
  grouped[1] = floorDiv(x.size(1), groups);
  grouped.insert(grouped.begin() + 1, groups);
  const Tensor split = x.reshape(grouped);
  const Statistics statistics = measure(call, split, axisRange(2, split.rank()));
  const Tensor normal =
      ((split - statistics.mean) * statistics.inverseDeviation).reshape(x.sizes());
  Shape channels(x.rank() - 1, 1);
  channels[0] = x.size(1);
  return withStatistics(call, affine(call, normal, channels), statistics);
}

/// `mean` and `variance` are vectors.
Results normalizeChannels(Call& call, const Tensor& x, const Tensor& mean, const Tensor& variance) {
  const Statistics statistics{mean, inverseDeviation(call, variance)};
  Tensor scale = statistics.inverseDeviation;
  if (call.has("weight")) scale = scale * call.coefficient("weight");
  Tensor shift = -(mean * scale);
  if (call.has("bias")) shift = shift + call.coefficient("bias");
  const Tensor result = multiplyAdd(x, scale.along(1, x.rank()), shift.along(1, x.rank()));
  return withStatistics(call, result, statistics);
}

/// Appends the running statistics after the call, which the functional overload returns.
Results withRunning(Call& call, Results results, const Tensor& mean, const Tensor& variance) {
  for (const Tensor& running : {mean, variance}) {
    const size_t position = results.tensors.size();
    results.tensors.push_back(call.isUsed(position) ? running.cast(call.dtype(position)) : running);
  }
  return results;
}

Results batchNorm(Call& call) {
  call.ignore({"cudnn_enabled", "momentum"});  // momentum only moves the running statistics
  const Tensor x = call.operand("input");
  call.require(x.rank() >= 2, "the input has no channels");
  const bool returnsRunning = call.resultCount() == 5;
  if (!call.has("training") || !call.flag("training")) {
    Results results = normalizeChannels(call, x, call.coefficient("running_mean"),
                                        call.coefficient("running_var"));
    if (!returnsRunning) return results;
    return withRunning(call, results, call.tensor("running_mean"), call.tensor("running_var"));
  }
  if (!returnsRunning && (call.has("running_mean") || call.has("running_var"))) {
    refuse("batch norm is in training mode; call model.eval() first");
  }
  std::vector<int> axes = axisRange(0, x.rank());
  axes.erase(axes.begin() + 1);
  const Tensor count = x.count(axes);
  const Tensor mean = x.mean(axes).flatten();
  const Tensor centred = x - mean.along(1, x.rank());
  const Tensor squares = (centred * centred).reduce(ScalarOp::Add, axes);
  Results results = normalizeChannels(call, x, mean, squares / count);
  if (!returnsRunning) return results;
  const auto moved = [&](Call::Name running, const Tensor& towards) {
    const double momentum = call.number("momentum");
    return towards * momentum + call.coefficient(running) * (1 - momentum);
  };
  return withRunning(call, results, moved("running_mean", mean),
                     moved("running_var", squares / (count - 1)));
}

}  // namespace

void addNormalizations(OperatorTable& table) {
  table.add("layer_norm native_layer_norm", layerNorm);
  table.add("rms_norm _fused_rms_norm", rmsNorm);
  table.add("group_norm native_group_norm", groupNorm);
  table.add(
      "batch_norm native_batch_norm _native_batch_norm_legit.no_stats "
      "_native_batch_norm_legit_no_training _batch_norm_no_update "
      "_native_batch_norm_legit_functional",
      batchNorm);
}

}  // namespace ferrule::ops

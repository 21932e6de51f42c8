// Activation functions and softmax.
#include <cmath>
#include <numbers>

#include "ops/table.h"

namespace ferrule::ops {
namespace {

Tensor gelu(Call& call) {
  const Tensor x = call.operand("self");
  const std::string form = call.text("approximate");
  if (form == "none") {
    const Tensor half = x * 0.5;
    return half * (map(ScalarOp::Erf, {x * (std::numbers::sqrt2 / 2)}) + 1);
  }
  call.require(form == "tanh", "approximate must be none or tanh");
  // (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), which is cheaper and does not cancel.
  const double slope = -2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x / (exp(x * multiplyAdd(x * x, slope * 0.044715, slope)) + 1);
}

Tensor hardSigmoid(const Tensor& x) { return minimum(maximum(x + 3, 0), 6) * (1.0 / 6); }

Tensor logOnePlusExp(const Tensor& x) { return map(ScalarOp::Log1p, {exp(x)}); }

Tensor leakyRelu(Call& call) {
  const Tensor x = call.operand("self");
  return select(less(0, x), x, x * call.coefficient("negative_slope"));
}

Tensor elu(Call& call) {
  const Tensor x = call.operand("self");
  const Tensor scale = call.coefficient("scale");
  const Tensor curve = map(ScalarOp::Expm1, {x * call.coefficient("input_scale")});
  return select(less(0, x), x * scale, curve * (call.coefficient("alpha") * scale));
}

Tensor softplus(Call& call) {
  const Tensor x = call.operand("self");
  const Tensor beta = call.coefficient("beta");
  return select(less(call.coefficient("threshold"), x * beta), x, logOnePlusExp(x * beta) / beta);
}

/// The operand of a softmax, and the axes that it normalises: one, or none at rank 0.
std::pair<Tensor, std::vector<int>> softmaxOperand(Call& call) {
  call.ignore({"dtype", "half_to_float"});  // the declared result has the dtype already
  const Tensor x = call.operand("self");
  if (!isFloat(x.dtype())) refuse("the input must be of a floating-point dtype");
  return {x, call.axes("dim", x.rank())};
}

Tensor softmax(Call& call) {
  const auto [x, axes] = softmaxOperand(call);
  const Tensor weights = exp(x - x.reduceKeeping(ScalarOp::Max, axes));
  return weights * (1 / weights.reduceKeeping(ScalarOp::Add, axes));
}

/// A row of nothing but -inf gives zeros.
Tensor safeSoftmax(Call& call) {
  const auto [x, axes] = softmaxOperand(call);
  const Tensor peak = x.reduceKeeping(ScalarOp::Max, axes);
  const Tensor masked = equal(peak, -HUGE_VAL);
  const Tensor weights = exp(x - select(masked, 0, peak));
  return weights * select(masked, 0, 1 / weights.reduceKeeping(ScalarOp::Add, axes));
}

Tensor logSoftmax(Call& call) {
  const auto [x, axes] = softmaxOperand(call);
  const Tensor shifted = x - x.reduceKeeping(ScalarOp::Max, axes);
  return shifted - log(exp(shifted).reduceKeeping(ScalarOp::Add, axes));
}

Lowering activation(Tensor (*function)(const Tensor&)) {
  return [function](Call& call) { return function(call.operand("self")); };
}

}  // namespace

void addActivations(OperatorTable& table) {
  table.add("relu", activation([](const Tensor& x) { return maximum(x, 0); }));
  table.add("sigmoid", activation([](const Tensor& x) { return 1 / (exp(-x) + 1); }));
  table.add("silu", activation([](const Tensor& x) { return x / (exp(-x) + 1); }));
  table.add("hardsigmoid", activation(hardSigmoid));
  table.add("hardswish", activation([](const Tensor& x) { return x * hardSigmoid(x); }));
  table.add("mish", activation([](const Tensor& x) {
              return x * map(ScalarOp::Tanh, {logOnePlusExp(x)});
            }));
  table.add("gelu", gelu);
  table.add("leaky_relu", leakyRelu);
  table.add("elu", elu);
  table.add("softplus", softplus);
  table.add("softmax.int _softmax", softmax);
  table.add("_safe_softmax", safeSoftmax);
  table.add("log_softmax.int _log_softmax", logSoftmax);
}

}  // namespace ferrule::ops

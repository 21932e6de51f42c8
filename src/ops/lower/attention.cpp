// Scaled dot-product attention.
#include <cmath>

#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// Grouped-query attention: each key or value head serves several adjacent query heads.
Tensor repeatHeads(const Tensor& x, const Expr& heads) {
  if (x.rank() < 3 || x.size(-3) == heads || x.size(-3) == 1) return x;
  const int axis = x.rank() - 3;
  Shape sizes = x.sizes();
  sizes[axis] = heads;
  std::vector<Expr> index = axisVariables(sizes);
  index[axis] = floorDiv(index[axis], floorDiv(heads, x.size(axis)));
  return x.view(sizes, index);
}

void refuseDropout(Call& call) {
  if (call.number("dropout_p") != 0) {
    refuse("attention dropout is in training mode; call model.eval() first");
  }
}

Results attention(Call& call) {
  refuseDropout(call);
  Tensor query = call.operand("query");
  Tensor key = call.operand("key");
  Tensor value = call.operand("value");
  call.require(call.rank() >= 2 && isFloat(call.dtype()), "the operands must be float matrices");
  // The CPU kernel has no such argument and always groups.
  if ((!call.declares("enable_gqa") || call.flag("enable_gqa")) && query.rank() >= 3) {
    key = repeatHeads(key, query.size(-3));
    value = repeatHeads(value, query.size(-3));
  }

  double scale = 1;
  if (call.has("scale")) {
    scale = call.number("scale");
  } else if (const auto features = query.size(-1).constant()) {
    scale = *features > 0 ? 1 / std::sqrt(static_cast<double>(*features)) : 1;
  } else {
    query = query / sqrt(query.count({-1}));
  }
  if (query.size(-1) == 0) {
    // Without features every score is 0, as it is with one feature that is 0.
    query = query.reduceKeeping(ScalarOp::Add, {query.rank() - 1});
    key = key.reduceKeeping(ScalarOp::Add, {key.rank() - 1});
  }

  const auto batched = [&](const Tensor& x, const Expr& rows, const Expr& columns) {
    Shape sizes(call.sizes().begin(), call.sizes().end() - 2);
    sizes.insert(sizes.end(), {rows, columns});
    return x.broadcast(sizes).value();
  };
  const Expr& queries = call.sizes()[call.rank() - 2];
  const Expr keys = key.size(-2);
  std::vector<Value> operands = {batched(query, queries, query.size(-1)),
                                 batched(key, keys, query.size(-1)),
                                 batched(value, keys, call.sizes().back())};
  if (call.has("attn_mask")) {
    const Tensor mask = call.tensor("attn_mask");
    operands.push_back(
        batched(mask.dtype() == DType::Bool ? mask : mask.cast(query.dtype()), queries, keys));
  }
  const prim::Attention how{scale, call.flag("is_causal"), call.isUsed(1)};
  const int last = call.rank() - 1;
  const Expr& width = call.sizes().back();
  Shape sizes = call.sizes();
  sizes.back() = width + (how.withTotals ? 1 : 0);
  const Tensor result =
      query.with(call.builder().add(how, std::move(operands), {query.dtype(), sizes}));
  if (!how.withTotals) return result;
  return {result.slice(last, 0, width), result.slice(last, width, 1).reshape(call.sizes(1))};
}

Tensor transposed(const Tensor& x) { return x.permute({0, 1, 3, 2}); }

Tensor multiply(const Tensor& a, const Tensor& b) {
  return a.with(a.builder().matmul(a.value(), b.value()));
}

/// Adds up the gradients of the query heads that shared each head of `x`.
Tensor sumOverGroups(const Tensor& gradient, const Tensor& x) {
  const Expr group = floorDiv(gradient.size(1), x.size(1));
  return gradient.reshape({x.size(0), x.size(1), group, x.size(2), x.size(3)})
      .reduce(ScalarOp::Add, {2});
}

/// The softmax's weights are computed again, from the logarithms that the forward pass kept.
Results attentionGradients(Call& call) {
  refuseDropout(call);
  const Tensor gradient = call.tensor("grad_out").widen();
  const Tensor query = call.tensor("query").widen();
  call.require(query.rank() == 4, "the operands must have four axes");
  const auto perQueryHead = [&](Call::Name name) {
    const Tensor x = repeatHeads(call.tensor(name).widen(), query.size(1));
    return x.broadcast({query.size(0), query.size(1), x.size(2), x.size(3)});
  };
  const Tensor key = perQueryHead("key");
  const Tensor value = perQueryHead("value");
  const Tensor scale =
      call.has("scale") ? call.tensor("scale", query.dtype()) : 1 / sqrt(query.count({-1}));

  Tensor scores = multiply(query, transposed(key)) * scale;
  if (call.has("attn_mask")) {
    const Tensor mask = call.tensor("attn_mask");
    scores = mask.dtype() == DType::Bool ? select(mask, scores, -HUGE_VAL)
                                         : scores + mask.cast(query.dtype());
  }
  Tensor weights = exp(scores - call.tensor("logsumexp", query.dtype()).unsqueeze(3));
  if (call.flag("is_causal")) {
    weights = select(lessEqual(weights.positions(3), weights.positions(2)), weights, 0);
  }
  const Tensor expected = (gradient * call.tensor("out").widen()).reduceKeeping(ScalarOp::Add, {3});
  const Tensor ofScores = weights * (multiply(gradient, transposed(value)) - expected) * scale;
  return {multiply(ofScores, key),
          sumOverGroups(multiply(transposed(ofScores), query), call.tensor("key")),
          sumOverGroups(multiply(transposed(weights), gradient), call.tensor("value"))};
}

}  // namespace

void addAttention(OperatorTable& table) {
  table.add("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu", attention);
  table.add("_scaled_dot_product_flash_attention_for_cpu_backward", attentionGradients);
}

}  // namespace ferrule::ops

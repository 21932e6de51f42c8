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

Tensor attention(Call& call) {
  if (call.number("dropout_p") != 0) {
    refuse("attention dropout is in training mode; call model.eval() first");
  }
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
  const prim::Attention how{scale, call.flag("is_causal")};

  return query.with(call.builder().add(how, std::move(operands), {query.dtype(), call.sizes()}));
}

}  // namespace

void addAttention(OperatorTable& table) {
  table.add("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu", attention);
}

}  // namespace ferrule::ops

// Comparisons, logical and bitwise operators, and selection by a mask.
#include "ops/table.h"

namespace ferrule::ops {
namespace {

Lowering comparison(ScalarOp op, Call::Name left, Call::Name right) {
  return [=](Call& call) {
    const DType common = call.promotedType(left, right);
    return map(op, {call.operand(left, common), call.operand(right, common)});
  };
}

void addComparison(OperatorTable& table, std::string_view name, const Lowering& lowering) {
  table.add(concat(name, ".Tensor ", name, ".Scalar prims.", name), lowering);
}

void addLogical(OperatorTable& table, std::string_view name, ScalarOp op) {
  table.add(concat("logical_", name), [op](Call& call) {
    return map(op, {call.tensor("self", DType::Bool), call.tensor("other", DType::Bool)});
  });
}

Lowering bitwise(ScalarOp op) {
  return [op](Call& call) { return map(op, {call.operand("self"), call.operand("other")}); };
}

Lowering predicate(Tensor (*test)(const Tensor&)) {
  return [test](Call& call) { return test(call.tensor("self").widen()); };
}

Tensor isIn(Call& call) {
  call.ignore({"assume_unique"});  // it only permits a faster method
  const DType common = call.promotedType("elements", "test_elements");
  const Tensor x = call.operand("elements", common);
  const Tensor found = equal(x.unsqueeze(x.rank()), call.operand("test_elements", common).flatten())
                           .reduce(ScalarOp::Max, {x.rank()});
  return call.flag("invert") ? ~found : found;
}

Lowering choice(Call::Name condition, Call::Name ifTrue, Call::Name ifFalse) {
  return [=](Call& call) {
    return select(call.tensor(condition, DType::Bool), call.tensor(ifTrue, call.dtype()),
                  call.tensor(ifFalse, call.dtype()));
  };
}

Lowering triangle(bool upper) {
  return [upper](Call& call) {
    const Tensor x = call.tensor("self");
    const Shape plane = {x.size(-2), x.size(-1)};
    const std::vector<Expr> at = axisVariables(plane);
    const Tensor offset = x.index(at[1] - at[0], plane);
    const Tensor diagonal = call.tensor("diagonal", DType::I64);
    return select(upper ? lessEqual(diagonal, offset) : lessEqual(offset, diagonal), x, 0);
  };
}

Results assertion(Call& call) {
  const std::string detail = call.has("assert_msg") ? ": " + call.text("assert_msg") : "";
  call.assertAtRunTime(call.tensor("self", DType::Bool), "assertion failed" + detail);
  return std::vector<Tensor>();
}

}  // namespace

void addLogic(OperatorTable& table) {
  using enum ScalarOp;
  addComparison(table, "eq", comparison(Equal, "self", "other"));
  addComparison(table, "ne", comparison(NotEqual, "self", "other"));
  addComparison(table, "lt", comparison(Less, "self", "other"));
  addComparison(table, "le", comparison(LessEqual, "self", "other"));
  addComparison(table, "gt", comparison(Less, "other", "self"));
  addComparison(table, "ge", comparison(LessEqual, "other", "self"));

  for (const auto& [name, op] : {std::pair{"and", And}, {"or", Or}, {"xor", Xor}}) {
    addLogical(table, name, op);
    const std::string base = concat("bitwise_", name);
    table.add(concat(base, ".Tensor ", base, ".Scalar ", base, ".Scalar_Tensor prims.", base),
              bitwise(op));
  }
  table.add("logical_not", [](Call& call) { return ~call.tensor("self", DType::Bool); });
  table.add("bitwise_not prims.bitwise_not", [](Call& call) { return ~call.tensor("self"); });
  table.add(
      "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar "
      "bitwise_left_shift.Scalar_Tensor __lshift__.Tensor __lshift__.Scalar prims.shift_left",
      bitwise(ShiftLeft));
  table.add(
      "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar "
      "bitwise_right_shift.Scalar_Tensor __rshift__.Tensor __rshift__.Scalar "
      "prims.shift_right_arithmetic",
      bitwise(ShiftRight));

  table.add("isnan", predicate(isNan));
  table.add("isinf", predicate(isInfinite));
  table.add("isfinite prims.isfinite",
            predicate([](const Tensor& x) { return ~(isNan(x) | isInfinite(x)); }));
  table.add("signbit prims.signbit", predicate(signBit));

  table.add("isin.Tensor_Tensor", isIn);

  table.add("where.self", choice("condition", "self", "other"));
  table.add("prims.where", choice("pred", "a", "b"));
  table.add("masked_fill.Scalar masked_fill.Tensor", choice("mask", "value", "self"));
  table.add("_assert_async _assert_async.msg", assertion);
  table.add("tril", triangle(/*upper=*/false));
  table.add("triu", triangle(/*upper=*/true));
}

}  // namespace ferrule::ops

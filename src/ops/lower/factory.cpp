// Operators that make a tensor from numbers.
#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// The declared result says all that the arguments about its type do.
void readType(Call& call) {
  call.readTensorOptions();
  call.ignore({"self", "a", "size", "shape", "stride", "strides", "physical_layout"});
}

Lowering filledWith(double value) {
  return [value](Call& call) {
    readType(call);
    return Tensor(call.builder(), call.builder().constant(value, call.dtype(), call.sizes()));
  };
}

Lowering filledFrom(Call::Name name) {
  return [name](Call& call) {
    readType(call);
    return call.tensor(name, call.dtype()).broadcast(call.sizes());
  };
}

Tensor arange(Call& call) {
  readType(call);
  call.ignore({"end", "length"});
  call.require(call.rank() == 1, "the result must be a vector");
  const auto integer = [&](Call::Name name, int64_t otherwise) {
    return call.has(name) ? call.asSize(name) : Expr(otherwise);
  };
  const auto positions = [&](const Expr& start, const Expr& step) {
    const Expr value = start + axisVariables(call.sizes())[0] * step;
    return Tensor(call.builder(), call.builder().index(value, call.sizes()));
  };
  const auto start = integer("start", 0);
  const auto step = integer("step", 1);
  if (start && step) return positions(*start, *step).cast(call.dtype());
  const DType real = call.dtype() == DType::F64 ? DType::F64 : call.wideFloat();
  const DType wide = isFloat(call.dtype()) ? real : DType::I64;
  Tensor offsets = positions(0, 1).cast(wide);
  if (call.has("step")) offsets = offsets * call.tensor("step", wide);
  return (offsets + call.tensor("start", wide)).cast(call.dtype());
}

/// Even steps from `start` to `end`, computed in `wide` and taken from the nearer end, as in eager.
/// The ends are first converted to the result's dtype, which truncates them for integers.
Tensor evenSteps(Call& call, DType wide) {
  readType(call);
  call.ignore({"steps"});
  const Tensor start = call.tensor("start", call.dtype()).cast(wide);
  const Tensor end = call.tensor("end", call.dtype()).cast(wide);
  const Expr& count = call.sizes().at(0);
  const Expr at = axisVariables(call.sizes())[0];
  const auto number = [&](const Expr& value) { return start.index(value, call.sizes()); };
  const Tensor step = (end - start) / start.index(max(count - 1, 1), {}).cast(wide);
  const Tensor nearStart = less(number(at), number(max(floorDiv(count, 2), 1)));
  const Tensor offset = select(nearStart, number(at), number(at + 1 - count)).cast(wide);
  return multiplyAdd(step, offset, select(nearStart, start, end));
}

/// Eager makes a single element from `start` as it is given, and never looks at `end`.
Tensor orIfSingle(Call& call, const Tensor& many, const Tensor& single) {
  const Tensor isSingle = equal(many.index(call.sizes().at(0), {}), 1);
  return select(isSingle, single.cast(call.dtype()), many.cast(call.dtype()));
}

Tensor linspace(Call& call) {
  const DType wide = isFloat(call.dtype()) ? computeType(call.dtype()) : DType::F64;
  return orIfSingle(call, evenSteps(call, wide), call.tensor("start", call.dtype()));
}

Tensor logspace(Call& call) {
  const auto power = [&](const Tensor& x) { return map(ScalarOp::Pow, {call.number("base"), x}); };
  return orIfSingle(call, power(evenSteps(call, DType::F64)),
                    power(call.tensor("start", DType::F64)));
}

Tensor eye(Call& call) {
  readType(call);
  call.ignore({"n", "m"});
  const std::vector<Expr> at = axisVariables(call.sizes());
  const Tensor offset(call.builder(), call.builder().index(at.at(1) - at.at(0), call.sizes()));
  return equal(offset, 0).cast(call.dtype());
}

}  // namespace

void addFactories(OperatorTable& table) {
  table.add("zeros zeros_like new_zeros zero", filledWith(0));
  table.add("ones ones_like new_ones", filledWith(1));
  // Zeros, so that the same call always gives the same bits.
  table.add(
      "empty.memory_format empty_like empty_strided empty_permuted new_empty "
      "new_empty_strided prims.empty prims.empty_strided prims.empty_permuted",
      filledWith(0));
  table.add("full full_like new_full prims.full prims.full_like", filledFrom("fill_value"));
  table.add("fill.Scalar fill.Tensor prims.fill", filledFrom("value"));
  table.add("scalar_tensor prims.scalar_tensor", filledFrom("s"));
  table.add("arange arange.start arange.start_step prims.iota", arange);
  table.add("eye eye.m", eye);
  for (const char* overload : {"", ".Tensor_Tensor", ".Tensor_Scalar", ".Scalar_Tensor"}) {
    table.add(concat("linspace", overload), linspace);
    table.add(concat("logspace", overload), logspace);
  }
}

}  // namespace ferrule::ops

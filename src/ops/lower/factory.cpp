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
  const DType wide = isFloat(call.dtype()) ? DType::F64 : DType::I64;
  Tensor offsets = positions(0, 1).cast(wide);
  if (call.has("step")) offsets = offsets * call.tensor("step", wide);
  return (offsets + call.tensor("start", wide)).cast(call.dtype());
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
}

}  // namespace ferrule::ops

#include "kernel/math.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <string_view>

#include "kernel/math_f32.h"
#include "runtime/kernel_abi.h"
#include "support/error.h"

namespace ferrule::kernel {
namespace {

#define FERRULE_NAME_OF(function, arity) std::string_view(#function),
constexpr std::array kLibmNames = {FERRULE_MATH_FUNCTIONS(FERRULE_NAME_OF)};
#undef FERRULE_NAME_OF

Reg loadPointer(Builder& builder, Reg base, int64_t bytes) {
  return builder.loadInvariant(Type::address(), builder.offset(base, builder.integer(bytes), 1));
}

Reg libmFunction(Builder& builder, Reg context, ScalarOp op) {
  const auto* found = std::ranges::find(kLibmNames, op == ScalarOp::Rem ? "fmod" : name(op));
  FERRULE_CHECK(found != kLibmNames.end(), "the runtime has no function for ", op);
  const Reg table = loadPointer(builder, context, offsetof(ferrule_kernel_context, math));
  return loadPointer(builder, table, (found - kLibmNames.begin()) * int64_t{sizeof(void*)});
}

Reg callLibm(Builder& builder, Reg context, ScalarOp op, const Regs& operands) {
  const Reg function = context ? libmFunction(builder, context, op) : Reg{};
  const int lanes = std::max(operands.front().type.lanes, operands.back().type.lanes);
  Regs results;
  for (int lane = 0; lane < lanes; ++lane) {
    Regs arguments;
    for (const Reg& operand : operands) {
      const Reg scalar = operand.type.lanes == 1 ? operand : builder.extract(operand, lane);
      arguments.push_back(function ? builder.cast(scalar, DType::F64) : scalar);
    }
    const Reg result = function ? builder.callPointer(function, arguments, {DType::F64})
                                : builder.builtin(op, arguments);
    results.push_back(builder.cast(result, operands[0].type.dtype));
  }
  return builder.pack(results);
}

Reg anyLane(Builder& builder, Reg mask) {
  std::vector<int64_t> padded(std::bit_ceil(static_cast<unsigned>(mask.type.lanes)));
  for (int lane = 0; lane < mask.type.lanes; ++lane) padded[lane] = lane;
  const Reg integers = builder.cast(mask, DType::I32);
  const Reg largest = builder.reduce(ScalarOp::Max, builder.shuffle(integers, integers, padded));
  return builder.cast(largest, DType::Bool);
}

/// Only the lanes that are too large for the polynomial take libm's result.
Reg sinOrCos(Builder& builder, Reg context, ScalarOp op, Reg x) {
  const Reg fast = op == ScalarOp::Sin ? f32::sin(builder, x) : f32::cos(builder, x);
  const Reg limit = builder.constant(f32::kLargestAngle, x.type);
  const Reg isLarge = builder.less(limit, builder.apply(ScalarOp::Abs, {x}));
  return builder.choose(
      anyLane(builder, isLarge),
      [&] { return Regs{builder.select(isLarge, callLibm(builder, context, op, {x}), fast)}; },
      [&] { return Regs{fast}; })[0];
}

/// None if the function has no polynomial.
Reg expandF32(Builder& builder, Reg context, ScalarOp op, Reg x) {
  switch (op) {
    case ScalarOp::Exp:
      return f32::exp(builder, x);
    case ScalarOp::Expm1:
      return f32::expm1(builder, x);
    case ScalarOp::Log:
      return f32::log(builder, x);
    case ScalarOp::Log1p:
      return f32::log1p(builder, x);
    case ScalarOp::Log2:
      return f32::log2(builder, x);
    case ScalarOp::Tanh:
      return f32::tanh(builder, x);
    case ScalarOp::Erf:
      return f32::erf(builder, x);
    case ScalarOp::Sin:
    case ScalarOp::Cos:
      return sinOrCos(builder, context, op, x);
    default:
      return {};
  }
}

}  // namespace

Reg applyMath(Builder& builder, Reg context, ScalarOp op, const Regs& operands) {
  FERRULE_CHECK(std::ssize(operands) == arity(op), op, " has ", operands.size(), " operands");
  const DType dtype = operands[0].type.dtype;
  if (isInstruction(op, dtype)) return builder.apply(op, operands);
  FERRULE_CHECK(op != ScalarOp::Cast && accepts(op, dtype) && operands.back().type.dtype == dtype,
                op, " cannot take ", operands[0].type, " and ", operands.back().type);
  if (dtype == DType::F32) {
    if (const Reg result = expandF32(builder, context, op, operands[0])) return result;
  }
  return callLibm(builder, context, op, operands);
}

Reg expOfNonPositive(Builder& builder, Reg context, Reg x) {
  if (x.type.dtype == DType::F32) return f32::expOfNonPositive(builder, x);
  return applyMath(builder, context, ScalarOp::Exp, {x});
}

}  // namespace ferrule::kernel

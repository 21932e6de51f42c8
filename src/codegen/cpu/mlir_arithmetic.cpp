#include "codegen/cpu/mlir_arithmetic.h"

#include <cmath>
#include <utility>

#include "support/error.h"

namespace ferrule::codegen {
namespace {

using enum ScalarOp;

bool isUnsigned(DType dtype) { return dtype == DType::Bool || dtype == DType::U8; }
int bitWidth(DType dtype) { return dtype == DType::Bool ? 1 : 8 * byteSize(dtype); }

/// F16 as a float type, which exists only on the way to and from F32.
std::string floatingHalf(int lanes) {
  return lanes == 1 ? "f16" : "vector<" + std::to_string(lanes) + "xf16>";
}

MlirValue widenHalf(MlirWriter& out, MlirValue x) {
  if (x.type.dtype == DType::BF16) {
    const MlirValue bits = out.binary("arith.shli", out.convert("arith.extui", x, DType::I32), 16);
    return out.convert("arith.bitcast", bits, DType::F32);
  }
  const std::string half = floatingHalf(x.type.lanes);
  const kernel::Type type = {DType::F32, x.type.lanes};
  const MlirValue value = out.define(x.type, "arith.bitcast ", x, " : ", x.type, " to ", half);
  return out.define(type, "arith.extf ", value, " : ", half, " to ", type);
}

MlirValue roundToF16(MlirWriter& out, MlirValue x) {
  const std::string half = floatingHalf(x.type.lanes);
  const kernel::Type type = {DType::F16, x.type.lanes};
  const MlirValue value = out.define(type, "arith.truncf ", x, " : ", x.type, " to ", half);
  return out.define(type, "arith.bitcast ", value, " : ", half, " to ", type);
}

MlirValue roundToBF16(MlirWriter& out, MlirValue x) {
  constexpr int64_t kQuietNaN = 0x7FC0;
  const MlirValue bits = out.convert("arith.bitcast", x, DType::I32);
  const MlirValue odd = out.binary("arith.andi", out.binary("arith.shrui", bits, 16), 1);
  const MlirValue biased = out.binary("arith.addi", out.binary("arith.addi", bits, 0x7FFF), odd);
  const MlirValue rounded = out.binary("arith.shrui", biased, 16);
  const MlirValue isNaN = out.compare("uno", x, x);
  const MlirValue result = out.select(isNaN, out.constant(kQuietNaN, bits.type), rounded);
  return out.convert("arith.trunci", result, DType::BF16);
}

/// Narrow integers take the low bits of a wider one, as in torch: -1.0 becomes 255 in U8.
MlirValue truncateFloat(MlirWriter& out, MlirValue x, DType dtype) {
  const bool wide = dtype == DType::I64 || (dtype == DType::U8 && x.type.dtype == DType::F64);
  const MlirValue integer = out.convert("arith.fptosi", x, wide ? DType::I64 : DType::I32);
  return writeCast(out, out.unary("llvm.freeze", integer), dtype);
}

MlirValue divide(MlirWriter& out, ScalarOp op, MlirValue a, MlirValue b) {
  const bool isSigned = !isUnsigned(a.type.dtype);
  const char* operation = op == Div ? (isSigned ? "arith.divsi" : "arith.divui")
                                    : (isSigned ? "arith.remsi" : "arith.remui");
  if (b.literal != nullptr && std::get<int64_t>(*b.literal) > 0) return out.binary(operation, a, b);

  // The divisors that can trap, 0 and -1, are replaced by 1.
  const MlirValue traps =
      isSigned ? out.compare("ule", out.binary("arith.addi", b, 1), 1) : out.compare("eq", b, 0);
  const MlirValue divisor = out.select(traps, out.constant(int64_t{1}, b.type), b);
  const MlirValue result = out.binary(operation, a, divisor);
  return op == Div ? out.select(traps, out.binary("arith.muli", a, b), result) : result;
}

MlirValue shift(MlirWriter& out, ScalarOp op, MlirValue x, MlirValue count) {
  const int width = bitWidth(x.type.dtype);
  if (op == ShiftRight && !isUnsigned(x.type.dtype)) {
    return out.binary("arith.shrsi", x, out.binary("arith.minui", count, width - 1));
  }
  const MlirValue shifted = out.binary(op == ShiftLeft ? "arith.shli" : "arith.shrui", x, count);
  const MlirValue inRange = out.compare("ult", count, width);
  return out.select(inRange, shifted, out.constant(int64_t{0}, x.type));
}

MlirValue applyToIntegers(MlirWriter& out, ScalarOp op, MlirValue a, MlirValue b) {
  const bool isSigned = !isUnsigned(a.type.dtype);
  switch (op) {
    case Neg:
      return out.binary("arith.subi", out.constant(int64_t{0}, a.type), a);
    case Abs:
      return isSigned ? out.unary("math.absi", a) : a;
    case Add:
      return out.binary("arith.addi", a, b);
    case Sub:
      return out.binary("arith.subi", a, b);
    case Mul:
      return out.binary("arith.muli", a, b);
    case Div:
    case Rem:
      return divide(out, op, a, b);
    case Min:
      return out.binary(isSigned ? "arith.minsi" : "arith.minui", a, b);
    case Max:
      return out.binary(isSigned ? "arith.maxsi" : "arith.maxui", a, b);
    case Equal:
      return out.compare("eq", a, b);
    case NotEqual:
      return out.compare("ne", a, b);
    case Less:
      return out.compare(isSigned ? "slt" : "ult", a, b);
    case LessEqual:
      return out.compare(isSigned ? "sle" : "ule", a, b);
    case Not:
      return out.binary("arith.xori", a, -1);
    case And:
      return out.binary("arith.andi", a, b);
    case Or:
      return out.binary("arith.ori", a, b);
    case Xor:
      return out.binary("arith.xori", a, b);
    case ShiftLeft:
    case ShiftRight:
      return shift(out, op, a, b);
    default:
      FERRULE_FAIL("no code for ", op, " of ", a.type);
  }
}

bool isNeverNaN(MlirValue x) {
  return x.literal != nullptr && !std::isnan(std::get<double>(*x.literal));
}

/// x86's instruction is `a > b ? a : b`, which passes on only the NaNs of `b`.
MlirValue extremum(MlirWriter& out, ScalarOp op, MlirValue a, MlirValue b, Isa isa) {
  if (isa == Isa::Neon) return out.binary(op == Max ? "arith.maximumf" : "arith.minimumf", a, b);
  if (isNeverNaN(b)) std::swap(a, b);
  const MlirValue result = out.select(out.compare(op == Max ? "ogt" : "olt", a, b), a, b);
  return isNeverNaN(a) ? result : out.select(out.compare("uno", a, a), a, result);
}

MlirValue applyToFloats(MlirWriter& out, ScalarOp op, MlirValue a, MlirValue b, Isa isa) {
  switch (op) {
    case Neg:
      return out.unary("arith.negf", a);
    case Abs:
      return out.unary("math.absf", a);
    case Add:
      return out.binary("arith.addf", a, b);
    case Sub:
      return out.binary("arith.subf", a, b);
    case Mul:
      return out.binary("arith.mulf", a, b);
    case Div:
      return out.binary("arith.divf", a, b);
    case Min:
    case Max:
      return extremum(out, op, a, b, isa);
    case Equal:
      return out.compare("oeq", a, b);
    case NotEqual:
      return out.compare("une", a, b);
    case Less:
      return out.compare("olt", a, b);
    case LessEqual:
      return out.compare("ole", a, b);
    case CopySign:
      return out.binary("math.copysign", a, b);
    case Floor:
      return out.unary("math.floor", a);
    case Ceil:
      return out.unary("math.ceil", a);
    case Trunc:
      return out.unary("math.trunc", a);
    case Round:
      return out.unary("math.roundeven", a);
    case Sqrt:
      return out.unary("math.sqrt", a);
    default:
      FERRULE_FAIL("no code for ", op, " of ", a.type);
  }
}

}  // namespace

MlirValue writeCast(MlirWriter& out, MlirValue x, DType dtype) {
  const DType from = x.type.dtype;
  if (from == dtype) return x;
  if (isHalf(from)) return writeCast(out, widenHalf(out, x), dtype);
  if (dtype == DType::F16) return roundToF16(out, writeCast(out, x, DType::F32));
  if (dtype == DType::BF16) return roundToBF16(out, writeCast(out, x, DType::F32));
  if (dtype == DType::Bool) return out.compare(isFloat(from) ? "une" : "ne", x, 0);

  const bool widens = bitWidth(dtype) > bitWidth(from);
  if (isFloat(from)) {
    if (!isFloat(dtype)) return truncateFloat(out, x, dtype);
    return out.convert(widens ? "arith.extf" : "arith.truncf", x, dtype);
  }
  if (isFloat(dtype)) {
    return out.convert(isUnsigned(from) ? "arith.uitofp" : "arith.sitofp", x, dtype);
  }
  if (widens) return out.convert(isUnsigned(from) ? "arith.extui" : "arith.extsi", x, dtype);
  if (bitWidth(dtype) < bitWidth(from)) return out.convert("arith.trunci", x, dtype);
  return {x.id, {dtype, x.type.lanes}};
}

MlirValue writeApply(MlirWriter& out, ScalarOp op, std::span<const MlirValue> operands, Isa isa) {
  const MlirValue a = operands.front();
  const MlirValue last = operands.back();
  if (op == Select) return out.select(a, operands[1], last);
  if (op == Fma) {
    return out.define(a.type, "math.fma ", a, ", ", operands[1], ", ", last, " : ", a.type);
  }
  if (isFloat(a.type.dtype)) return applyToFloats(out, op, a, last, isa);
  return applyToIntegers(out, op, a, last);
}

}  // namespace ferrule::codegen

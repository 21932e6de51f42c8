#include "codegen/gpu/arithmetic.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "support/error.h"

namespace ferrule::codegen {
namespace {

using enum ScalarOp;

bool isUnsigned(DType dtype) { return dtype == DType::Bool || dtype == DType::U8; }
std::string suffix(int lanes) { return lanes > 1 ? std::to_string(lanes) : ""; }

std::string converted(const std::string& text, DType dtype, int lanes) {
  return concat(lanes > 1 ? "convert_" : "(", typeName(dtype, lanes), lanes > 1 ? "(" : ")(", text,
                ')');
}

/// At least 32 bits wide, so that C does not promote it to a signed type, which must not overflow.
std::string asUnsigned(const Term& x) {
  if (x.lanes > 1) return concat("as_uint", x.lanes, '(', x.text, ')');
  return concat(x.dtype == DType::I64 ? "(ulong)" : "(uint)", x.text);
}

std::string wrapped(const std::string& text, const Term& like) {
  if (like.lanes > 1) return concat("as_int", like.lanes, '(', text, ')');
  return converted(text, like.dtype, 1);
}

bool isLiteralIn(const Term& x, int64_t least, int64_t most) {
  const auto* value = x.literal != nullptr ? std::get_if<int64_t>(x.literal) : nullptr;
  return value != nullptr && *value >= least && *value <= most;
}

/// Out of range it gives the least integer, and a narrow one takes the low bits: both as on x86.
std::string truncate(const Term& x, DType dtype) {
  const bool wide = dtype == DType::I64 || (dtype == DType::U8 && x.dtype == DType::F64);
  const DType through = wide ? DType::I64 : DType::I32;
  const std::string limit = literalText(std::ldexp(1.0, wide ? 63 : 31), x.dtype);
  const std::string least = literalText(wide ? INT64_MIN : int64_t{INT32_MIN}, through);
  const std::string integer =
      concat("fabs(", x.text, ") < ", limit, " ? ", converted(x.text, through, x.lanes), " : (",
             typeName(through, x.lanes), ')', least);
  return x.lanes > 1 ? integer : converted(integer, dtype, 1);
}

std::string cast(const Term& x, DType dtype) {
  if (x.dtype == dtype) return x.text;
  if (isHalf(x.dtype)) return cast({concat("from_", x.dtype, '(', x.text, ')'), DType::F32}, dtype);
  if (isHalf(dtype)) return concat("to_", dtype, '(', cast(x, DType::F32), ')');
  if (dtype == DType::Bool)
    return concat(x.text, " != ", literalText(convert(int64_t{0}, x.dtype), x.dtype));
  if (isFloat(x.dtype) && !isFloat(dtype)) return truncate(x, dtype);
  const bool isMask = x.dtype == DType::Bool && x.lanes > 1;
  return converted(isMask ? "-" + x.text : x.text, dtype, x.lanes);
}

std::string bitcast(const Term& x, DType dtype) {
  if (byteSize(dtype) < 4) return converted(x.text, dtype, 1);
  return concat("as_", typeName(dtype, x.lanes), '(', x.text, ')');
}

std::string divide(ScalarOp op, const Term& a, const Term& b) {
  std::string plain = concat(a.text, op == Div ? " / " : " % ", b.text);
  if (isLiteralIn(b, 1, INT64_MAX)) return plain;
  // The divisors that can trap are 0 and -1.
  const std::string traps = isUnsigned(b.dtype) ? b.text + " == 0" : asUnsigned(b) + " + 1 <= 1";
  const std::string instead =
      op == Div ? wrapped(concat(asUnsigned(a), " * ", asUnsigned(b)), a) : "0";
  return concat(traps, " ? ", instead, " : ", plain);
}

std::string shift(ScalarOp op, const Term& x, const Term& count) {
  const int width = 8 * byteSize(x.dtype);
  const auto by = [&](const std::string& bits) {
    return op == ShiftLeft ? wrapped(concat(asUnsigned(x), " << ", bits), x)
                           : concat(x.text, " >> ", bits);
  };
  if (isLiteralIn(count, 0, width - 1)) return by(concat(std::get<int64_t>(*count.literal)));
  const bool fills = op == ShiftRight && !isUnsigned(x.dtype);
  return concat(asUnsigned(count), " < ", width, " ? ", by(count.text), " : ",
                fills ? by(concat(width - 1)) : "0");
}

const char* symbolOf(ScalarOp op) {
  static constexpr std::array<std::pair<ScalarOp, const char*>, 11> kSymbols = {
      {{Add, " + "},
       {Sub, " - "},
       {Mul, " * "},
       {Div, " / "},
       {Equal, " == "},
       {NotEqual, " != "},
       {Less, " < "},
       {LessEqual, " <= "},
       {And, " & "},
       {Or, " | "},
       {Xor, " ^ "}}};
  const auto* found = std::ranges::find(kSymbols, op, &std::pair<ScalarOp, const char*>::first);
  return found != kSymbols.end() ? found->second : nullptr;
}

std::string applyToIntegers(ScalarOp op, const Term& a, const Term& b) {
  switch (op) {
    case Neg:
      return wrapped("-" + asUnsigned(a), a);
    case Abs:
      return concat(a.text, " < 0 ? ", applyToIntegers(Neg, a, a), " : ", a.text);
    case Add:
    case Sub:
    case Mul:
      return wrapped(concat(asUnsigned(a), symbolOf(op), asUnsigned(b)), a);
    case Div:
    case Rem:
      return divide(op, a, b);
    case Min:
    case Max:
      if (a.dtype == DType::Bool) return concat(a.text, op == Min ? " & " : " | ", b.text);
      return concat(a.text, op == Min ? " < " : " > ", b.text, " ? ", a.text, " : ", b.text);
    case Not:
      return (a.dtype == DType::Bool && a.lanes == 1 ? "!" : "~") + a.text;
    case ShiftLeft:
    case ShiftRight:
      return shift(op, a, b);
    default:
      FERRULE_CHECK(symbolOf(op) != nullptr, "no code for ", op, " of ", a.dtype);
      return concat(a.text, symbolOf(op), b.text);
  }
}

std::string applyToFloats(ScalarOp op, std::span<const Term> operands) {
  const std::string& a = operands.front().text;
  const std::string& b = operands.back().text;
  if (const char* symbol = symbolOf(op)) return concat(a, symbol, b);
  if (op == Neg) return "-" + a;
  if (op == Min || op == Max) {
    return concat("(", a, op == Min ? " < " : " > ", b, ") | (", a, " != ", a, ") ? ", a, " : ", b);
  }
  std::string_view function = name(op);
  if (op == Abs) function = "fabs";
  if (op == Rem) function = "fmod";
  if (op == Round) function = "rint";
  if (op == CopySign) function = "copysign";
  std::vector<std::string> arguments;
  for (const Term& operand : operands) arguments.push_back(operand.text);
  return concat(function, '(', join(arguments), ')');
}

}  // namespace

std::string typeName(DType dtype, int lanes) {
  static constexpr std::array<std::string_view, 10> kNames = {
      "bool", "uchar", "schar", "short", "int", "long", "ushort", "ushort", "float", "double"};
  if (dtype == DType::Bool && lanes > 1) dtype = DType::I32;
  return concat(kNames.at(static_cast<size_t>(dtype)), suffix(lanes));
}

std::string literalText(const Scalar& value, DType dtype) {
  if (isHalf(dtype)) return concat("to_", dtype, '(', literalText(value, DType::F32), ')');
  if (!isFloat(dtype)) {
    const int64_t integer = std::get<int64_t>(value);
    if (integer == INT64_MIN) return "(-9223372036854775807L - 1)";
    return concat("((", typeName(dtype), ')', integer, "L)");
  }
  const double real = std::get<double>(value);
  if (dtype == DType::F64) {
    if (std::isfinite(real)) return concat('(', std::hexfloat, real, ')');
    return concat("as_double(", literalText(std::bit_cast<int64_t>(real), DType::I64), ')');
  }
  const auto narrow = static_cast<float>(real);
  if (std::isfinite(narrow)) return concat('(', std::hexfloat, narrow, "f)");
  return concat("as_float(", literalText(int64_t{std::bit_cast<int32_t>(narrow)}, DType::I32), ')');
}

bool hasVectorForm(ScalarOp op, std::span<const Term> operands, DType result) {
  const DType dtype = operands.back().dtype;
  if (op == ShiftLeft || op == ShiftRight) return isLiteralIn(operands[1], 0, 31);
  if (op == Div || op == Rem) return isFloat(dtype);
  return !isComparison(op) || dtype != DType::Bool || result != DType::Bool;
}

std::string applyText(ScalarOp op, std::span<const Term> operands, DType result) {
  const Term& a = operands.front();
  const Term& last = operands.back();
  if (op == Cast) return cast(a, result);
  if (op == Bitcast) return bitcast(a, result);
  if (op == Select) return concat(a.text, " ? ", operands[1].text, " : ", last.text);
  return isFloat(a.dtype) ? applyToFloats(op, operands) : applyToIntegers(op, a, last);
}

}  // namespace ferrule::codegen

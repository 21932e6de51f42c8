#include "kernel/ir_fold.h"

#include <algorithm>

namespace ferrule::kernel {
namespace {

using enum ScalarOp;

/// The result in 64 bits, which the caller narrows.
std::optional<int64_t> evaluate(ScalarOp op, int64_t a, int64_t b) {
  const auto wrappingA = static_cast<uint64_t>(a);
  const auto wrappingB = static_cast<uint64_t>(b);
  switch (op) {
    case Add:
      return static_cast<int64_t>(wrappingA + wrappingB);
    case Sub:
      return static_cast<int64_t>(wrappingA - wrappingB);
    case Mul:
      return static_cast<int64_t>(wrappingA * wrappingB);
    case Div:
      return b > 0 ? std::optional(a / b) : std::nullopt;
    case Rem:
      return b > 0 ? std::optional(a % b) : std::nullopt;
    case Min:
      return std::min(a, b);
    case Max:
      return std::max(a, b);
    case Equal:
      return a == b;
    case NotEqual:
      return a != b;
    case Less:
      return a < b;
    case LessEqual:
      return a <= b;
    case And:
      return a & b;
    case Or:
      return a | b;
    case Xor:
      return a ^ b;
    default:
      return std::nullopt;
  }
}

Reg foldWithConstant(Builder& builder, ScalarOp op, Reg x, int64_t constant) {
  if (constant == 0) {
    if (op == Mul || op == And) return builder.constant(int64_t{0}, x.type);
    if (op == Add || op == Sub || op == Or || op == Xor || op == ShiftLeft || op == ShiftRight) {
      return x;
    }
  } else if (constant == 1) {
    const bool isBool = x.type.dtype == DType::Bool;
    if (op == Mul || op == Div || (op == And && isBool)) return x;
    if (op == Rem) return builder.constant(int64_t{0}, x.type);
    if (op == Or && isBool) return builder.constant(int64_t{1}, x.type);
  }
  return {};
}

bool commutes(ScalarOp op) { return op == Add || op == Mul || op == And || op == Or || op == Xor; }

}  // namespace

Reg foldIntegers(Builder& builder, ScalarOp op, Reg a, Reg b) {
  const Type result = isComparison(op) ? Type{DType::Bool, a.type.lanes} : a.type;
  const std::optional<int64_t> knownA = builder.known(a);
  const std::optional<int64_t> knownB = builder.known(b);
  if (knownA && knownB) {
    if (auto value = evaluate(op, *knownA, *knownB)) return builder.constant(*value, result);
  }
  if (knownB) return foldWithConstant(builder, op, a, *knownB);
  if (knownA && commutes(op)) return builder.apply(op, {b, a});
  if (knownA == 0 && (op == Div || op == Rem)) return a;
  if (a.id == b.id) {
    if (op == Min || op == Max || op == And || op == Or) return a;
    if (op == Equal || op == LessEqual) return builder.constant(int64_t{1}, result);
    if (op == Sub || op == Xor || isComparison(op)) return builder.constant(int64_t{0}, result);
  }
  return {};
}

}  // namespace ferrule::kernel

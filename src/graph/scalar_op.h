// Operations on single elements, shared by the graph and the kernel IR.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <variant>

#include "graph/dtype.h"

namespace ferrule {

/// Operands share one dtype, which is also the result's, except where noted. Integers wrap.
/// No operation traps or is undefined, whatever its operands. Only the casts and Select take F16
/// or BF16.
enum class ScalarOp : uint8_t {
  /// To any dtype, as torch's `to`: floats round to nearest even (F64 to a half type by way of
  /// F32), floats to integers truncate, and to Bool is `!= 0`.
  Cast,
  /// The same bits as another dtype of the same width. Neither is Bool.
  Bitcast,
  /// (Bool condition, if true, if false)
  Select,
  // Integers and floats.
  Neg,
  Abs,
  Add,
  Sub,
  Mul,
  /// Integers round toward zero. An integer divisor of 0 gives an unspecified value.
  Div,
  /// Takes the dividend's sign, as C's `%` and `fmod`.
  Rem,
  /// NaN if either operand is NaN. Also on Bool.
  Min,
  Max,
  // Comparisons of any computed dtype, giving Bool. With a NaN operand only NotEqual is true.
  Equal,
  NotEqual,
  Less,
  LessEqual,
  // Integers and Bool.
  Not,
  And,
  Or,
  Xor,
  // Integers. A count that is negative or at least the width shifts every bit out.
  ShiftLeft,
  ShiftRight,
  // Floats.
  /// a * b + c with one rounding
  Fma,
  CopySign,
  Floor,
  Ceil,
  Trunc,
  /// to nearest, ties to even
  Round,
  Sqrt,
  Exp,
  Expm1,
  Log,
  Log1p,
  Log2,
  Log10,
  Pow,
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan,
  Atan2,
  Sinh,
  Cosh,
  Tanh,
  Asinh,
  Acosh,
  Atanh,
  Erf,
  Erfc,
  Lgamma,
};

/// Lower case, and for the functions of libm their name there: "add", "less_equal", "log1p".
std::string_view name(ScalarOp op);
std::ostream& operator<<(std::ostream& out, ScalarOp op);
int arity(ScalarOp op);
bool isComparison(ScalarOp op);
/// Whether the operation is defined on operands of this dtype.
bool accepts(ScalarOp op, DType dtype);

/// A literal: a double for the float dtypes, an integer for the others.
using Scalar = std::variant<int64_t, double>;

/// The value that `value` has after a Cast to `dtype`. Half types keep F32's precision here and
/// are rounded where the literal is used.
Scalar convert(Scalar value, DType dtype);
/// The `x` for which `op(x, y)` is `y`. `op` is Add, Mul, Min or Max.
Scalar identity(ScalarOp op, DType dtype);
/// Prints every digit, so equal text means equal value.
std::ostream& operator<<(std::ostream& out, const Scalar& value);

}  // namespace ferrule

// Integer expressions, for symbolic sizes and for indices alike.
//
// An expression is kept as a canonical polynomial over atoms, so equal expressions usually compare
// equal. There is no remainder atom: `a % b` is stored as `a - a / b * b`, which makes the index
// arithmetic of a reshape cancel against the strides of the buffer that it reads.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <vector>

namespace ferrule {

struct Atom;
struct Monomial;

class Expr {
 public:
  static constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();

  Expr() = default;
  Expr(int64_t constant) : offset_(constant) {}  // NOLINT(google-explicit-constructor)

  /// A size that is fixed for one call and lies in [min, max]. `hint` is a typical value; it may
  /// guide choices that affect speed, never ones that affect results.
  static Expr symbol(int id, int64_t min, int64_t max, int64_t hint);
  /// An index in [0, extent). A variable of extent 1 is the constant 0.
  static Expr variable(int id, const Expr& extent);

  /// The expression is `offset()` plus the sum of `terms()`.
  int64_t offset() const { return offset_; }
  const std::vector<Monomial>& terms() const;

  std::optional<int64_t> constant() const;
  /// The atom that the expression consists of, or null.
  const Atom* atom() const;
  /// The value with every symbol at its hint and every variable at 0.
  int64_t hint() const;
  /// The value with each symbol and variable given by `leaf`.
  int64_t evaluate(const std::function<int64_t(const Atom&)>& leaf) const;

  /// Replaces variables, by id, all at once.
  Expr substitute(const std::map<int, Expr>& variables) const;
  bool uses(int variable) const;
  bool hasVariables() const;
  /// `c` such that the expression is `c * variable + rest`, with the variable in neither.
  std::optional<Expr> stride(int variable) const;
  /// Calls `visit` on every atom, nested ones included.
  void forEachAtom(const std::function<void(const Atom&)>& visit) const;

  friend Expr operator+(const Expr& a, const Expr& b);
  friend Expr operator*(const Expr& a, const Expr& b);
  /// Structural equality and order: `a != b` does not prove that the values differ.
  friend bool operator==(const Expr& a, const Expr& b);
  friend std::strong_ordering operator<=>(const Expr& a, const Expr& b);
  // Ordering operators would read as comparisons of values; use `provablyLessEqual`.
  friend bool operator<(const Expr&, int64_t) = delete;
  friend bool operator>(const Expr&, int64_t) = delete;
  friend bool operator<=(const Expr&, int64_t) = delete;
  friend bool operator>=(const Expr&, int64_t) = delete;

  /// Sums the terms, in any order, into canonical form.
  static Expr sum(std::vector<Monomial> terms, int64_t offset);
  static Expr of(std::shared_ptr<const Atom> atom);

 private:
  int64_t offset_ = 0;
  std::shared_ptr<const std::vector<Monomial>> terms_;
};

struct Atom {
  enum class Kind : uint8_t { Symbol, Variable, Div, Min, Max };
  Kind kind = Kind::Symbol;
  int id = 0;       ///< Symbol, Variable
  int64_t min = 0;  ///< Symbol
  int64_t max = 0;
  int64_t hint = 0;
  Expr a;  ///< a Variable's extent, or the left operand
  Expr b;
};

struct Monomial {
  int64_t coefficient = 1;
  std::vector<std::shared_ptr<const Atom>> factors;  ///< sorted; a power repeats its atom
};

Expr operator-(const Expr& a);
Expr operator-(const Expr& a, const Expr& b);
/// Rounds down, as Python's `//`. The divisor must be positive wherever the result is used.
Expr floorDiv(const Expr& a, const Expr& b);
Expr ceilDiv(const Expr& a, const Expr& b);
Expr mod(const Expr& a, const Expr& b);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
Expr clamp(const Expr& value, const Expr& low, const Expr& high);
Expr roundUp(const Expr& a, const Expr& multiple);

/// The hint, but at least `least` if the size varies, since it may then be far larger.
inline int64_t generousHint(const Expr& size, int64_t least) {
  return size.constant() || size.hint() > least ? size.hint() : least;
}

/// True only if `a <= b` for all values of the symbols and variables.
bool provablyLessEqual(const Expr& a, const Expr& b);
/// False only if the sizes provably differ. Equal symbolic sizes may be spelled differently.
bool mayEqual(const Expr& a, const Expr& b);
/// `a / b` if `b` is a single term that divides every term of `a`, or `a` is a multiple of `b`.
std::optional<Expr> exactDiv(const Expr& a, const Expr& b);

std::ostream& operator<<(std::ostream& out, const Expr& expr);

using Shape = std::vector<Expr>;

Expr product(const Shape& sizes);
/// `first, first + 1, ..., end - 1`
std::vector<int> axisRange(int first, int end);
/// Row-major strides.
Shape denseStrides(const Shape& sizes);
/// One variable per axis, with ids `first`, `first + 1`, ...
std::vector<Expr> axisVariables(const Shape& sizes, int first = 0);
/// The sum of `index[i] * strides[i]`.
Expr dot(const std::vector<Expr>& index, const Shape& strides);
/// The row-major index of position `flat`, which must be below `product(sizes)`.
std::vector<Expr> unflatten(const Expr& flat, const Shape& sizes);
/// Replaces each variable `i` by `index[i]`.
std::vector<Expr> atIndex(const std::vector<Expr>& exprs, const std::vector<Expr>& index);

}  // namespace ferrule

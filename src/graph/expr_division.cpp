// Division, minimum and maximum, which become atoms only where they cannot be simplified away.
#include <algorithm>
#include <numeric>

#include "graph/expr.h"
#include "graph/expr_internal.h"

namespace ferrule {
namespace {

Expr binaryAtom(Atom::Kind kind, const Expr& a, const Expr& b) {
  return Expr::of(std::make_shared<Atom>(Atom{kind, 0, 0, 0, 0, a, b}));
}

/// Removes one occurrence of the atom, if there is one.
bool removeFactor(Monomial& term, const Atom& atom) {
  const auto found =
      std::ranges::find_if(term.factors, [&](const auto& x) { return compare(*x, atom) == 0; });
  if (found == term.factors.end()) return false;
  term.factors.erase(found);
  return true;
}

std::optional<Monomial> divide(Monomial term, const Monomial& divisor) {
  const int64_t quotient = floorQuotient(term.coefficient, divisor.coefficient);
  if (divisor.coefficient != -1 && term.coefficient % divisor.coefficient != 0) return std::nullopt;
  term.coefficient = quotient;
  for (const auto& atom : divisor.factors) {
    if (!removeFactor(term, *atom)) return std::nullopt;
  }
  return term;
}

Monomial commonFactor(Monomial a, const Monomial& b) {
  Monomial common{std::gcd(a.coefficient, b.coefficient), {}};
  for (const auto& atom : b.factors) {
    if (removeFactor(a, *atom)) common.factors.push_back(atom);
  }
  return common;
}

struct Division {
  Expr quotient;
  Expr remainder;
};

/// Long division by the leading term: `a == quotient * b + remainder`. `b` is not 0.
Division longDivision(const Expr& a, const Expr& b) {
  constexpr int kMostRounds = 8;
  const Monomial leading = termsWithOffset(b).front();
  Division result{0, a};
  for (int round = 0; round < kMostRounds; ++round) {
    std::vector<Monomial> terms;
    for (const Monomial& term : termsWithOffset(result.remainder)) {
      if (auto quotient = divide(term, leading)) terms.push_back(*quotient);
    }
    if (terms.empty()) break;
    // With several terms in the divisor, one subtraction changes what the next one divides.
    if (termsWithOffset(b).size() > 1) terms.resize(1);
    const Expr step = Expr::sum(std::move(terms), 0);
    result = {result.quotient + step, result.remainder - step * b};
  }
  if (const auto divisor = b.constant()) {
    const Expr step = floorQuotient(result.remainder.offset(), *divisor);
    result = {result.quotient + step, result.remainder - step * b};
  }
  return result;
}

bool isDigit(const Expr& value, const Expr& base) {
  return provablyLessEqual(0, value) && provablyLessEqual(value + 1, base);
}

/// `(g * x + y) / (g * c)` is `x / c` if `0 <= y < g`.
std::optional<Expr> cancelCommonFactor(const Expr& a, const Expr& b) {
  const std::vector<Monomial> divisor = termsWithOffset(b);
  for (Monomial common : a.terms()) {
    for (const Monomial& term : divisor) common = commonFactor(common, term);
    const Expr factor = Expr::sum({common}, 0);
    if (factor == 1 || factor == b) continue;
    const Division parts = longDivision(a, factor);
    if (isDigit(parts.remainder, factor)) {
      return floorDiv(parts.quotient, longDivision(b, factor).quotient);
    }
  }
  return std::nullopt;
}

Expr irreducibleQuotient(const Expr& a, const Expr& b) {
  if (a == 0 || isDigit(a, b)) return 0;
  if (auto simpler = cancelCommonFactor(a, b)) return *simpler;
  const Expr unshifted = a - a.offset();
  if (const Atom* inner = unshifted.atom(); inner != nullptr && inner->kind == Atom::Kind::Div) {
    return floorDiv(inner->a + inner->b * a.offset(), inner->b * b);
  }
  return binaryAtom(Atom::Kind::Div, a, b);
}

}  // namespace

std::optional<Expr> exactDiv(const Expr& a, const Expr& b) {
  if (b == 0) return std::nullopt;
  const Division parts = longDivision(a, b);
  return parts.remainder == 0 ? std::optional(parts.quotient) : std::nullopt;
}

Expr floorDiv(const Expr& a, const Expr& b) {
  if (const auto divisor = b.constant()) {
    if (a.constant()) return floorQuotient(a.offset(), *divisor);
    if (*divisor == 0) return 0;
    if (*divisor == 1) return a;
    if (*divisor < 0) return floorDiv(-a, -b);
  }
  const Division parts = longDivision(a, b);
  return parts.quotient + irreducibleQuotient(parts.remainder, b);
}

Expr ceilDiv(const Expr& a, const Expr& b) { return floorDiv(a + b - 1, b); }
Expr mod(const Expr& a, const Expr& b) { return a - floorDiv(a, b) * b; }
Expr roundUp(const Expr& a, const Expr& multiple) { return ceilDiv(a, multiple) * multiple; }

Expr min(const Expr& a, const Expr& b) {
  if (provablyLessEqual(a, b)) return a;
  if (provablyLessEqual(b, a)) return b;
  return (a <=> b) < 0 ? binaryAtom(Atom::Kind::Min, a, b) : binaryAtom(Atom::Kind::Min, b, a);
}

Expr max(const Expr& a, const Expr& b) {
  if (provablyLessEqual(a, b)) return b;
  if (provablyLessEqual(b, a)) return a;
  return (a <=> b) < 0 ? binaryAtom(Atom::Kind::Max, a, b) : binaryAtom(Atom::Kind::Max, b, a);
}

Expr clamp(const Expr& value, const Expr& low, const Expr& high) {
  return min(max(value, low), high);
}

}  // namespace ferrule

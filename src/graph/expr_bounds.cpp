// Proves inequalities between expressions, by intervals and by eliminating one atom at a time.
#include <algorithm>

#include "graph/expr.h"
#include "graph/expr_internal.h"

namespace ferrule {
namespace {

/// Ends at or beyond `kInfinite` are unbounded.
struct Interval {
  int64_t low = 0;
  int64_t high = 0;
};

constexpr int64_t kInfinite = int64_t{1} << 61;

Interval saturated(__int128 low, __int128 high) {
  return {static_cast<int64_t>(std::clamp<__int128>(low, -kInfinite, kInfinite - 1)),
          static_cast<int64_t>(std::clamp<__int128>(high, -kInfinite + 1, kInfinite))};
}

Interval operator+(Interval a, Interval b) {
  return saturated(std::min(a.low, b.low) == -kInfinite ? -kInfinite : a.low + b.low,
                   std::max(a.high, b.high) == kInfinite ? kInfinite : a.high + b.high);
}

Interval operator*(Interval a, Interval b) {
  const auto [low, high] = std::minmax({__int128{a.low} * b.low, __int128{a.low} * b.high,
                                        __int128{a.high} * b.low, __int128{a.high} * b.high});
  return saturated(low, high);
}

Interval interval(const Expr& expr);

Interval quotientInterval(Interval a, Interval b) {
  b = {std::max<int64_t>(b.low, 1), std::max<int64_t>(b.high, 1)};
  const int64_t low = floorQuotient(a.low, a.low < 0 ? b.low : b.high);
  const int64_t high = floorQuotient(a.high, a.high < 0 ? b.high : b.low);
  return {a.low == -kInfinite ? a.low : low, a.high == kInfinite ? a.high : high};
}

Interval interval(const Atom& atom) {
  if (atom.kind == Atom::Kind::Symbol) return saturated(atom.min, atom.max);
  const Interval a = interval(atom.a);
  if (atom.kind == Atom::Kind::Variable) {
    return {0, a.high == kInfinite ? kInfinite : std::max<int64_t>(a.high - 1, 0)};
  }
  const Interval b = interval(atom.b);
  if (atom.kind == Atom::Kind::Div) return quotientInterval(a, b);
  if (atom.kind == Atom::Kind::Min) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  return {std::max(a.low, b.low), std::max(a.high, b.high)};
}

Interval interval(const Expr& expr) {
  Interval total = saturated(expr.offset(), expr.offset());
  for (const Monomial& term : expr.terms()) {
    Interval value = saturated(term.coefficient, term.coefficient);
    for (const auto& atom : term.factors) value = value * interval(*atom);
    total = total + value;
  }
  return total;
}

/// Orders atoms so that one comes before the atoms that its bounds are written in.
int depth(const Atom& atom) {
  if (atom.kind == Atom::Kind::Symbol) return 0;
  int deepest = 0;
  for (const Expr* operand : {&atom.a, &atom.b}) {
    for (const Monomial& term : operand->terms()) {
      for (const auto& inner : term.factors) deepest = std::max(deepest, depth(*inner));
    }
  }
  return deepest + 1;
}

/// `slope * atom + rest`. The slope holds the atom too where the expression has a power of it.
struct Line {
  std::shared_ptr<const Atom> atom;
  Expr slope;
  Expr rest;

  Expr at(const Expr& value) const { return slope * value + rest; }
};

Line lineInDeepestAtom(const Expr& expr) {
  Line line;
  for (const Monomial& term : expr.terms()) {
    for (const auto& atom : term.factors) {
      if (!line.atom || depth(*atom) > depth(*line.atom)) line.atom = atom;
    }
  }
  std::vector<Monomial> with;
  std::vector<Monomial> without;
  for (Monomial term : expr.terms()) {
    const auto found = std::ranges::find_if(
        term.factors, [&](const auto& atom) { return compare(*atom, *line.atom) == 0; });
    const bool present = found != term.factors.end();
    if (present) term.factors.erase(found);
    (present ? with : without).push_back(std::move(term));
  }
  line.slope = Expr::sum(std::move(with), 0);
  line.rest = Expr::sum(std::move(without), expr.offset());
  return line;
}

class Prover {
 public:
  bool nonNegative(const Expr& expr) {
    if (const auto value = expr.constant()) return *value >= 0;
    const Interval range = interval(expr);
    if (range.low >= 0) return true;
    if (range.high < 0 || --budget_ < 0) return false;
    const Line line = lineInDeepestAtom(expr);
    const Atom& atom = *line.atom;
    const bool rising = nonNegative(line.slope);
    const bool falling = !rising && nonNegative(-line.slope);
    switch (atom.kind) {
      case Atom::Kind::Symbol:
        if (rising) return nonNegative(line.at(atom.min));
        return falling && atom.max < kInfinite && nonNegative(line.at(atom.max));
      case Atom::Kind::Variable:
        return (falling || nonNegative(line.rest)) && (rising || nonNegative(line.at(atom.a - 1)));
      case Atom::Kind::Div:
        return (rising || falling) && quotientNonNegative(line, rising);
      default:
        if (atom.kind == Atom::Kind::Min ? falling : rising) {
          return nonNegative(line.at(atom.a)) || nonNegative(line.at(atom.b));
        }
        return nonNegative(line.at(atom.a)) && nonNegative(line.at(atom.b));
    }
  }

 private:
  /// For `q = a / b`, `b * q` lies in `[a - b + 1, a]`; an integer `e` is at least 0 if `b * e >
  /// -b`.
  bool quotientNonNegative(const Line& line, bool rising) {
    const Expr& a = line.atom->a;
    const Expr& b = line.atom->b;
    if (nonNegative(line.slope * (rising ? a - b + 1 : a) + b * line.rest + b - 1)) return true;
    return rising && nonNegative(a) && nonNegative(line.rest);
  }

  int budget_ = 64;
};

}  // namespace

bool provablyLessEqual(const Expr& a, const Expr& b) {
  if (a.constant() && b.constant()) return a.offset() <= b.offset();
  // Slices mark "to the end" with the largest integer, which no difference could hold.
  if (b == Expr::kUnbounded) return true;
  try {
    return Prover().nonNegative(b - a);
  } catch (const SizeOverflow&) {
    return false;
  }
}

}  // namespace ferrule

// The polynomial ring of expressions: canonical form, comparison, substitution and printing.
#include "graph/expr.h"

#include <algorithm>
#include <numeric>
#include <ostream>

#include "graph/expr_internal.h"
#include "support/error.h"

namespace ferrule {
namespace {

int64_t checkedAdd(int64_t a, int64_t b) {
  int64_t result = 0;
  if (__builtin_add_overflow(a, b, &result)) throw SizeOverflow();
  return result;
}

int64_t checkedMul(int64_t a, int64_t b) {
  int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result)) throw SizeOverflow();
  return result;
}

/// Higher degrees come first, which makes the first term the leading one for division.
std::strong_ordering compareFactors(const Monomial& a, const Monomial& b) {
  if (auto order = b.factors.size() <=> a.factors.size(); order != 0) return order;
  for (size_t i = 0; i < a.factors.size(); ++i) {
    if (auto order = compare(*a.factors[i], *b.factors[i]); order != 0) return order;
  }
  return std::strong_ordering::equal;
}

Monomial multiply(const Monomial& a, const Monomial& b) {
  Monomial result{checkedMul(a.coefficient, b.coefficient), {}};
  std::ranges::merge(a.factors, b.factors, std::back_inserter(result.factors),
                     [](const auto& x, const auto& y) { return compare(*x, *y) < 0; });
  return result;
}

bool anyAtom(const Expr& expr, const auto& test) {
  for (const Monomial& term : expr.terms()) {
    for (const auto& atom : term.factors) {
      if (test(*atom)) return true;
      if (!isLeaf(*atom) && (anyAtom(atom->a, test) || anyAtom(atom->b, test))) return true;
    }
  }
  return false;
}

int64_t evaluateAtom(const Atom& atom, const std::function<int64_t(const Atom&)>& leaf) {
  if (isLeaf(atom)) return leaf(atom);
  const int64_t a = atom.a.evaluate(leaf);
  const int64_t b = atom.b.evaluate(leaf);
  if (atom.kind == Atom::Kind::Div) return floorQuotient(a, b);
  return atom.kind == Atom::Kind::Min ? std::min(a, b) : std::max(a, b);
}

Expr substituteAtom(const std::shared_ptr<const Atom>& atom, const std::map<int, Expr>& variables) {
  if (atom->kind == Atom::Kind::Variable && variables.contains(atom->id)) {
    return variables.at(atom->id);
  }
  if (isLeaf(*atom)) return Expr::of(atom);
  const Expr a = atom->a.substitute(variables);
  const Expr b = atom->b.substitute(variables);
  if (a == atom->a && b == atom->b) return Expr::of(atom);
  if (atom->kind == Atom::Kind::Div) return floorDiv(a, b);
  return atom->kind == Atom::Kind::Min ? min(a, b) : max(a, b);
}

std::ostream& operator<<(std::ostream& out, const Atom& atom) {
  switch (atom.kind) {
    case Atom::Kind::Symbol:
      return out << 's' << atom.id;
    case Atom::Kind::Variable:
      return out << 'i' << atom.id;
    case Atom::Kind::Div:
      return out << "div(" << atom.a << ", " << atom.b << ')';
    default:
      return out << (atom.kind == Atom::Kind::Min ? "min(" : "max(") << atom.a << ", " << atom.b
                 << ')';
  }
}

}  // namespace

std::strong_ordering compare(const Atom& a, const Atom& b) {
  if (&a == &b) return std::strong_ordering::equal;
  if (auto order = std::tie(a.kind, a.id) <=> std::tie(b.kind, b.id); order != 0) return order;
  if (auto order = a.a <=> b.a; order != 0) return order;
  return a.b <=> b.b;
}

int64_t floorQuotient(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return checkedMul(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

std::vector<Monomial> termsWithOffset(const Expr& expr) {
  std::vector<Monomial> terms = expr.terms();
  if (expr.offset() != 0) terms.push_back({expr.offset(), {}});
  return terms;
}

Expr Expr::symbol(int id, int64_t min, int64_t max, int64_t hint) {
  return of(std::make_shared<Atom>(Atom{Atom::Kind::Symbol, id, min, max, hint, {}, {}}));
}

Expr Expr::variable(int id, const Expr& extent) {
  if (extent == 1) return 0;
  return of(std::make_shared<Atom>(Atom{Atom::Kind::Variable, id, 0, 0, 0, extent, {}}));
}

Expr Expr::of(std::shared_ptr<const Atom> atom) { return sum({{1, {std::move(atom)}}}, 0); }

Expr Expr::sum(std::vector<Monomial> terms, int64_t offset) {
  std::ranges::sort(terms, [](const auto& a, const auto& b) { return compareFactors(a, b) < 0; });
  std::vector<Monomial> merged;
  for (Monomial& term : terms) {
    if (term.factors.empty()) {
      offset = checkedAdd(offset, term.coefficient);
    } else if (!merged.empty() && compareFactors(merged.back(), term) == 0) {
      merged.back().coefficient = checkedAdd(merged.back().coefficient, term.coefficient);
    } else {
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Monomial& term) { return term.coefficient == 0; });
  Expr result = offset;
  if (!merged.empty()) result.terms_ = std::make_shared<std::vector<Monomial>>(std::move(merged));
  return result;
}

const std::vector<Monomial>& Expr::terms() const {
  static const std::vector<Monomial> kNone;
  return terms_ ? *terms_ : kNone;
}

std::optional<int64_t> Expr::constant() const {
  return terms_ ? std::nullopt : std::optional(offset_);
}

const Atom* Expr::atom() const {
  if (offset_ != 0 || terms().size() != 1) return nullptr;
  const Monomial& term = terms().front();
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors.front().get() : nullptr;
}

int64_t Expr::hint() const {
  return evaluate([](const Atom& atom) { return atom.hint; });
}

int64_t Expr::evaluate(const std::function<int64_t(const Atom&)>& leaf) const {
  int64_t total = offset_;
  for (const Monomial& term : terms()) {
    int64_t value = term.coefficient;
    for (const auto& atom : term.factors) value = checkedMul(value, evaluateAtom(*atom, leaf));
    total = checkedAdd(total, value);
  }
  return total;
}

Expr Expr::substitute(const std::map<int, Expr>& variables) const {
  if (!hasVariables()) return *this;
  Expr total = offset_;
  for (const Monomial& term : terms()) {
    Expr value = term.coefficient;
    for (const auto& atom : term.factors) value = value * substituteAtom(atom, variables);
    total = total + value;
  }
  return total;
}

bool Expr::uses(int variable) const {
  return anyAtom(*this, [&](const Atom& atom) {
    return atom.kind == Atom::Kind::Variable && atom.id == variable;
  });
}

bool Expr::hasVariables() const {
  return anyAtom(*this, [](const Atom& atom) { return atom.kind == Atom::Kind::Variable; });
}

std::optional<Expr> Expr::stride(int variable) const {
  std::vector<Monomial> found;
  for (Monomial term : terms()) {
    const size_t power = std::erase_if(term.factors, [&](const auto& atom) {
      return atom->kind == Atom::Kind::Variable && atom->id == variable;
    });
    const bool nested = std::ranges::any_of(term.factors, [&](const auto& atom) {
      return !isLeaf(*atom) && (atom->a.uses(variable) || atom->b.uses(variable));
    });
    if (power > 1 || nested) return std::nullopt;
    if (power == 1) found.push_back(std::move(term));
  }
  return sum(std::move(found), 0);
}

void Expr::forEachAtom(const std::function<void(const Atom&)>& visit) const {
  anyAtom(*this, [&](const Atom& atom) {
    visit(atom);
    return false;
  });
}

Expr operator+(const Expr& a, const Expr& b) {
  const int64_t offset = checkedAdd(a.offset_, b.offset_);
  if (!a.terms_ || !b.terms_) {
    Expr result = a.terms_ ? a : b;
    result.offset_ = offset;
    return result;
  }
  std::vector<Monomial> terms = a.terms();
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return Expr::sum(std::move(terms), offset);
}

Expr operator*(const Expr& a, const Expr& b) {
  if (!a.terms_ && !b.terms_) return checkedMul(a.offset_, b.offset_);
  if (a == 1) return b;
  if (b == 1) return a;
  constexpr size_t kMostTerms = 4096;
  const std::vector<Monomial> right = termsWithOffset(b);
  if (a.terms().size() * right.size() > kMostTerms) throw SizeOverflow();
  std::vector<Monomial> terms;
  for (const Monomial& x : termsWithOffset(a)) {
    for (const Monomial& y : right) terms.push_back(multiply(x, y));
  }
  return Expr::sum(std::move(terms), 0);
}

Expr operator-(const Expr& a) { return a * -1; }
Expr operator-(const Expr& a, const Expr& b) { return a + -b; }

bool operator==(const Expr& a, const Expr& b) { return (a <=> b) == 0; }

std::strong_ordering operator<=>(const Expr& a, const Expr& b) {
  if (auto order = a.offset_ <=> b.offset_; order != 0 || a.terms_ == b.terms_) return order;
  if (auto order = a.terms().size() <=> b.terms().size(); order != 0) return order;
  for (size_t i = 0; i < a.terms().size(); ++i) {
    const Monomial& x = a.terms()[i];
    const Monomial& y = b.terms()[i];
    if (auto order = x.coefficient <=> y.coefficient; order != 0) return order;
    if (auto order = compareFactors(x, y); order != 0) return order;
  }
  return std::strong_ordering::equal;
}

std::ostream& operator<<(std::ostream& out, const Expr& expr) {
  if (expr.terms().empty()) return out << expr.offset();
  bool first = true;
  for (const Monomial& term : termsWithOffset(expr)) {
    const bool negative = term.coefficient < 0;
    const auto bits = static_cast<uint64_t>(term.coefficient);
    const uint64_t magnitude = negative ? -bits : bits;
    if (!first) out << (negative ? " - " : " + ");
    if (first && negative) out << '-';
    const char* separator = "";
    if (magnitude != 1 || term.factors.empty()) {
      out << magnitude;
      separator = "*";
    }
    for (const auto& atom : term.factors) {
      out << separator << *atom;
      separator = "*";
    }
    first = false;
  }
  return out;
}

bool mayEqual(const Expr& a, const Expr& b) { return (a - b).constant().value_or(0) == 0; }

std::vector<int> axisRange(int first, int end) {
  std::vector<int> axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Expr product(const Shape& sizes) {
  Expr result = 1;
  for (const Expr& size : sizes) result = result * size;
  return result;
}

Shape denseStrides(const Shape& sizes) {
  Shape strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * sizes[i - 1];
  return strides;
}

std::vector<Expr> axisVariables(const Shape& sizes, int first) {
  std::vector<Expr> variables;
  variables.reserve(sizes.size());
  for (const Expr& size : sizes) variables.push_back(Expr::variable(first++, size));
  return variables;
}

Expr dot(const std::vector<Expr>& index, const Shape& strides) {
  FERRULE_CHECK(index.size() == strides.size(), "an index of the wrong rank");
  Expr result;
  for (size_t i = 0; i < index.size(); ++i) result = result + index[i] * strides[i];
  return result;
}

std::vector<Expr> unflatten(const Expr& flat, const Shape& sizes) {
  const Shape strides = denseStrides(sizes);
  std::vector<Expr> index;
  Expr outer;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const Expr quotient = sizes[i] == 1 ? outer : floorDiv(flat, strides[i]);
    index.push_back(quotient - outer * sizes[i]);
    outer = quotient;
  }
  return index;
}

std::vector<Expr> atIndex(const std::vector<Expr>& exprs, const std::vector<Expr>& index) {
  std::map<int, Expr> variables;
  for (const Expr& value : index) variables.emplace(static_cast<int>(variables.size()), value);
  std::vector<Expr> result;
  result.reserve(exprs.size());
  for (const Expr& expr : exprs) result.push_back(expr.substitute(variables));
  return result;
}

}  // namespace ferrule

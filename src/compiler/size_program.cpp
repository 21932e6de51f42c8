#include "compiler/size_program.h"

#include <optional>

#include "support/error.h"

namespace ferrule {

using runtime::SizeRef;

SizeRef SizeProgram::emit(Kind kind, int64_t a, int64_t b) {
  const auto [entry, fresh] = known_.try_emplace({kind, a, b}, static_cast<SizeRef>(ops_.size()));
  if (fresh) ops_.push_back({kind, a, b});
  return entry->second;
}

SizeRef SizeProgram::of(const Atom& atom) {
  FERRULE_CHECK(atom.kind != Atom::Kind::Variable, "a size depends on a loop");
  if (atom.kind == Atom::Kind::Symbol) return emit(Kind::Symbol, atom.id);
  const SizeRef a = of(atom.a);
  const SizeRef b = of(atom.b);
  if (atom.kind == Atom::Kind::Div) return emit(Kind::FloorDiv, a, b);
  return emit(atom.kind == Atom::Kind::Min ? Kind::Min : Kind::Max, a, b);
}

SizeRef SizeProgram::of(const Expr& expr) {
  std::optional<SizeRef> total;
  if (expr.offset() != 0 || expr.constant()) total = emit(Kind::Constant, expr.offset());
  for (const Monomial& term : expr.terms()) {
    SizeRef value = of(*term.factors.front());
    for (size_t i = 1; i < term.factors.size(); ++i)
      value = emit(Kind::Mul, value, of(*term.factors[i]));
    if (term.coefficient != 1)
      value = emit(Kind::Mul, value, emit(Kind::Constant, term.coefficient));
    total = total ? emit(Kind::Add, *total, value) : value;
  }
  return total.value_or(0);
}

std::vector<SizeRef> SizeProgram::of(const Shape& exprs) {
  std::vector<SizeRef> refs;
  refs.reserve(exprs.size());
  for (const Expr& expr : exprs) refs.push_back(of(expr));
  return refs;
}

}  // namespace ferrule

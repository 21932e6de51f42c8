#include "kernel/plan/domain.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"

namespace ferrule::kernel {
namespace {

const Atom& atomOf(const Expr& variable) {
  const Atom* atom = variable.atom();
  FERRULE_CHECK(atom != nullptr && atom->kind == Atom::Kind::Variable, variable, " is no variable");
  return *atom;
}

}  // namespace

std::vector<Expr> Variables::fresh(const Shape& extents) {
  std::vector<Expr> variables;
  variables.reserve(extents.size());
  for (const Expr& extent : extents) variables.push_back(fresh(extent));
  return variables;
}

int idOf(const Expr& variable) { return atomOf(variable).id; }
const Expr& extentOf(const Expr& variable) { return atomOf(variable).a; }

std::vector<Expr> with(std::vector<Expr> exprs, const Expr& variable, const Expr& value) {
  if (variable.constant()) return exprs;
  for (Expr& expr : exprs) expr = expr.substitute({{idOf(variable), value}});
  return exprs;
}

std::vector<Expr> atStep(std::vector<Expr> exprs, const std::vector<Expr>& loops,
                         const Expr& step) {
  const std::vector<Expr> positions = unflatten(step, extentsOf(loops));
  std::map<int, Expr> values;
  for (size_t i = 0; i < loops.size(); ++i) {
    if (!loops[i].constant()) values.emplace(idOf(loops[i]), positions[i]);
  }
  for (Expr& expr : exprs) expr = expr.substitute(values);
  return exprs;
}

Shape extentsOf(const std::vector<Expr>& variables) {
  Shape extents;
  for (const Expr& variable : variables) {
    extents.push_back(variable.constant() ? 1 : extentOf(variable));
  }
  return extents;
}

int64_t typicalStep(const Expr& offset, const Expr& variable) {
  if (variable.constant()) return 0;
  const int id = idOf(variable);
  // Mid-range, since padding clamps the ends; even, since a reshape wraps after an even count.
  const auto at = [&](int64_t shift) {
    return offset.evaluate([&](const Atom& atom) {
      if (atom.kind == Atom::Kind::Symbol) return atom.hint;
      return (atom.a.hint() - 1) / 4 * 2 + (atom.id == id ? shift : 0);
    });
  };
  return std::abs(at(1) - at(0));
}

std::vector<int> orderByStep(const std::vector<Expr>& variables, const Expr& guide) {
  std::vector<int64_t> steps;
  std::vector<int> moving;
  for (const Expr& variable : variables) {
    const int64_t step = typicalStep(guide, variable);
    if (step != 0) moving.push_back(static_cast<int>(steps.size()));
    steps.push_back(step);
  }
  std::vector<int> sorted = moving;
  std::ranges::stable_sort(sorted, [&](int a, int b) { return steps[a] > steps[b]; });
  std::vector<int> order(variables.size());
  std::iota(order.begin(), order.end(), 0);
  for (size_t i = 0; i < moving.size(); ++i) order[moving[i]] = sorted[i];
  return order;
}

Domain::Domain(const std::vector<Expr>& variables, std::vector<Expr> index,
               std::vector<Expr> offsets)
    : loops(variables), index(std::move(index)), offsets(std::move(offsets)) {
  std::erase(loops, Expr(0));
}

void Domain::replace(const std::map<int, Expr>& values) {
  for (Expr& expr : index) expr = expr.substitute(values);
  for (Expr& expr : offsets) expr = expr.substitute(values);
}

bool Domain::splitOne(Variables& names) {
  std::vector<Atom> divisions;
  for (const Expr& offset : offsets) {
    offset.forEachAtom([&](const Atom& atom) {
      if (atom.kind == Atom::Kind::Div && !atom.b.hasVariables()) divisions.push_back(atom);
    });
  }
  for (const Atom& division : divisions) {
    const auto loop = std::ranges::find(loops, division.a);
    if (loop == loops.end()) continue;
    const std::optional<Expr> count = exactDiv(extentOf(*loop), division.b);
    if (!count || *count == 1) continue;
    const Expr outer = names.fresh(*count);
    const Expr inner = names.fresh(division.b);
    replace({{idOf(*loop), outer * division.b + inner}});
    *loop = inner;
    loops.insert(loop, outer);
    return true;
  }
  return false;
}

void Domain::splitDivisions(Variables& names) {
  while (splitOne(names)) {
  }
}

bool Domain::joinable(const Expr& outer, const Expr& inner) const {
  return std::ranges::all_of(offsets, [&](const Expr& offset) {
    const std::optional<Expr> outerStride = offset.stride(idOf(outer));
    const std::optional<Expr> innerStride = offset.stride(idOf(inner));
    return outerStride && innerStride && *outerStride == *innerStride * extentOf(inner);
  });
}

void Domain::simplify(Variables& names) {
  splitDivisions(names);
  if (!offsets.empty()) {
    std::vector<Expr> ordered;
    for (const int position : orderByStep(loops, offsets.front()))
      ordered.push_back(loops[position]);
    loops = std::move(ordered);
  }
  for (size_t i = loops.size(); i > 1; --i) {
    const Expr outer = loops[i - 2];
    const Expr inner = loops[i - 1];
    if (!joinable(outer, inner)) continue;
    const Expr joined = names.fresh(extentOf(outer) * extentOf(inner));
    replace({{idOf(outer), floorDiv(joined, extentOf(inner))},
             {idOf(inner), mod(joined, extentOf(inner))}});
    loops[i - 2] = joined;
    loops.erase(loops.begin() + static_cast<ptrdiff_t>(i) - 1);
  }
}

}  // namespace ferrule::kernel

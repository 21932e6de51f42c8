#include "kernel/plan/accesses.h"

#include <algorithm>

#include "graph/analysis.h"

namespace ferrule::kernel {
namespace {

constexpr int64_t kFunctionCost = 8;

std::set<Expr> variablesIn(const Expr& expr) {
  std::set<Expr> found;
  expr.forEachAtom([&](const Atom& atom) {
    if (atom.kind == Atom::Kind::Variable) found.insert(Expr::variable(atom.id, atom.a));
  });
  return found;
}

}  // namespace

std::optional<Expr> staticIndex(Value indices, const std::vector<Expr>& index, const Expr& extent) {
  const std::optional<Expr> position = asIndex(indices);
  if (!position) return std::nullopt;
  return clamp(atIndex({*position}, index).front(), 0, extent - 1);
}

Accesses::Accesses(const Plan& plan, Variables& names, Value value, const std::vector<Expr>& index,
                   bool defines)
    : plan_(plan), names_(names) {
  visit(value, index, 1, defines);
}

void Accesses::visit(Value value, const std::vector<Expr>& index, const Expr& repeats,
                     bool defines) {
  if (!seen_.emplace(value->id, index).second) return;
  const std::vector<Value>& operands = value->operands;
  if (!defines && plan_.isStored(value)) {
    reads.push_back({value, index, plan_.storageOf(value).at(index)});
    cost_ = cost_ + repeats;
  } else if (const auto* view = value->as<prim::View>()) {
    visit(operands[0], atIndex(view->index, index), repeats, false);
  } else if (const auto* position = value->as<prim::Index>()) {
    positions_.push_back(atIndex({position->value}, index).front());
  } else if (const auto* reduce = value->as<prim::Reduce>()) {
    const Shape folded(operands[0]->sizes().end() - reduce->axes, operands[0]->sizes().end());
    terms_ = std::max(terms_, generousHint(product(folded), 128));
    std::vector<Expr> inner = index;
    for (const Expr& variable : names_.fresh(folded)) {
      inner.push_back(variable);
      folded_.push_back(variable);
    }
    visit(operands[0], inner, repeats * product(folded), false);
  } else if (value->is<prim::Gather>()) {
    std::vector<Expr> picked;
    for (int axis = 0; axis < operands[0]->rank(); ++axis) {
      const Expr& extent = operands[0]->size(axis);
      const std::optional<Expr> known = staticIndex(operands[axis + 1], index, extent);
      if (!known) visit(operands[axis + 1], index, repeats, false);
      picked.push_back(known ? *known : names_.fresh(extent));
    }
    visit(operands[0], picked, repeats, false);
  } else {
    const auto* map = value->as<prim::Map>();
    if (map != nullptr && map->op >= ScalarOp::Sqrt) cost_ = cost_ + repeats * kFunctionCost;
    for (const Value operand : operands) visit(operand, index, repeats, false);
  }
}

Expr Accesses::mainOffset() const {
  Expr best;
  double most = 0;
  for (const Read& read : reads) {
    double elements = 1;
    for (const Expr& variable : variablesIn(read.offset)) {
      elements *= static_cast<double>(extentOf(variable).hint());
    }
    if (elements > most) {
      most = elements;
      best = read.offset;
    }
  }
  return best;
}

std::vector<Expr> Accesses::offsets(const Expr& first) const {
  std::vector<Expr> all = {first};
  for (const Read& read : reads) all.push_back(read.offset);
  all.insert(all.end(), positions_.begin(), positions_.end());
  return all;
}

bool Accesses::reducesAlongMemory() const {
  const Expr offset = mainOffset();
  int64_t least = Expr::kUnbounded;
  bool folded = false;
  for (const Expr& variable : variablesIn(offset)) {
    const int64_t step = typicalStep(offset, variable);
    if (step == 0 || step >= least) continue;
    least = step;
    folded = std::ranges::find(folded_, variable) != folded_.end();
  }
  return folded;
}

}  // namespace ferrule::kernel

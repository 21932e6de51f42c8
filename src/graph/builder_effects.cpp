// The builder's effects, and its care for sizes that depend on data.
#include <algorithm>
#include <utility>

#include "graph/analysis.h"
#include "graph/builder.h"

namespace ferrule {

Value GraphBuilder::addEffect(std::unique_ptr<Node> node) {
  if (node->is<prim::Begin>()) regions_.push_back(node->id);
  if (node->is<prim::End>() && !regions_.empty()) {
    std::erase_if(known_, [&](const auto& entry) { return entry.second->id > regions_.back(); });
    counts_.clear();
    regions_.pop_back();
  }
  return graph_.nodes.emplace_back(std::move(node)).get();
}

void GraphBuilder::require(Value condition, std::string message) {
  const auto made = std::ssize(graph_.nodes);
  const Value checked = check(constant(0, DType::I64, {}), condition, std::move(message));
  const bool isNew = checked->is<prim::Check>() && checked->id >= made;
  if (isNew) add(prim::Assert{}, {checked}, checked->type);
}

void GraphBuilder::assume(const Expr& margin, const std::string& problem) {
  if (provablyLessEqual(0, margin)) return;
  const std::vector<int> symbols = measuredSymbols(graph_, margin);
  if (symbols.empty()) {
    const bool known = std::ranges::count(graph_.guards, margin, &Signature::Guard::condition) > 0;
    if (!known) graph_.guards.push_back({margin, "no " + problem});
  } else if (std::ranges::all_of(symbols, [&](int id) { return measured_.contains(id); })) {
    require(map(ScalarOp::LessEqual, {constant(0, DType::I64, {}), index(margin, {})}), problem);
  } else {
    waiting_.push_back({margin, problem});
  }
}

void GraphBuilder::assumeEqual(const Expr& a, const Expr& b, std::optional<int64_t> exception) {
  // Some of torch's shape functions leave such checks to the kernel, and a read could overrun.
  if ((a - b).constant() || (exception && a == *exception)) return;
  const auto closeness = [&](const Expr& other) { return min(a - other, other - a); };
  assume(exception ? max(closeness(b), closeness(*exception)) : closeness(b),
         "mismatch of sizes" + (source_.empty() ? "" : " at " + source_));
}

bool GraphBuilder::isUnmeasured(const Expr& size) const {
  const Atom* atom = size.atom();
  return atom != nullptr && atom->kind == Atom::Kind::Symbol &&
         graph_.symbols.at(atom->id).measured && !measured_.contains(atom->id);
}

void GraphBuilder::measure(Value value, const Expr& size, const std::string& problem) {
  if (!isUnmeasured(size)) return require(map(ScalarOp::Equal, {value, index(size, {})}), problem);
  const Atom& symbol = *size.atom();
  const Value low = map(ScalarOp::LessEqual, {constant(symbol.min, DType::I64, {}), value});
  const Value high = map(ScalarOp::LessEqual, {value, constant(symbol.max, DType::I64, {})});
  add(prim::Measure{symbol.id}, {check(value, map(ScalarOp::And, {low, high}), problem)},
      value->type);
  measured_.insert(symbol.id);
  for (const auto& [margin, text] : std::exchange(waiting_, {})) assume(margin, text);
}

Expr GraphBuilder::measure(Value value, int64_t hint) {
  const auto* known = value->as<prim::Constant>();
  if (known != nullptr) return std::get<int64_t>(known->value);
  const auto [found, fresh] = counts_.try_emplace(value);
  if (!fresh) return found->second;
  const int id = static_cast<int>(graph_.symbols.size());
  found->second = Expr::symbol(id, 0, Expr::kUnbounded, std::max<int64_t>(hint, 2));
  graph_.symbols.push_back({"the number of entries at " + source_, found->second, true});
  measure(value, found->second, "too many entries at " + source_);
  return found->second;
}

void GraphBuilder::begin(Value condition) {
  add(prim::Begin{}, {cast(condition, DType::I64)}, {DType::I64, {}});
}

void GraphBuilder::end(Value repeat) {
  add(prim::End{}, {cast(repeat, DType::I64)}, {DType::I64, {}});
}

void GraphBuilder::assign(int cell, Value value) { add(prim::Assign{cell}, {value}, value->type); }

Value GraphBuilder::read(int cell, TensorType type) {
  return copy(add(prim::Cell{cell}, {}, std::move(type)));
}

bool GraphBuilder::mayVanish(const Expr& size) const {
  bool counted = !measuredSymbols(graph_, size).empty();
  size.forEachAtom(
      [&](const Atom& atom) { counted |= atom.kind == Atom::Kind::Symbol && atom.min < 1; });
  return counted && !provablyLessEqual(1, size);
}

std::vector<int> GraphBuilder::vanishingAxes(Value source, const Shape& read) const {
  std::vector<int> axes;
  if (source->is<prim::Constant, prim::Undefined, prim::Index>()) return axes;
  for (int axis = 0; axis < source->rank(); ++axis) {
    const Expr& size = source->size(axis);
    const auto vanishesToo = [&](const Expr& other) {
      return exactDiv(other, size) || provablyLessEqual(other, size);
    };
    if (mayVanish(size) && std::ranges::none_of(read, vanishesToo)) axes.push_back(axis);
  }
  return axes;
}

Value GraphBuilder::neverEmpty(Value source, const std::vector<int>& axes) {
  Shape sizes = source->sizes();
  for (const int axis : axes) sizes[axis] = max(sizes[axis], 1);
  if (sizes == source->sizes()) return source;
  return insert(constant(0, source->dtype(), sizes), source, axisVariables(source->sizes()));
}

}  // namespace ferrule

// Follows the elements of a prepared buffer back to the weights, a box at a time. A box is cut
// until every index is affine in it, which leaves offsets and strides that need no code to undo.
#include "compiler/remnants.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "graph/analysis.h"
#include "runtime/store.h"

namespace ferrule {
namespace {

using runtime::Remnant;

// Past these limits, the original of a weight is kept.
constexpr int kMostCuts = 2048;  // for each buffer
constexpr int64_t kMostRuns = int64_t{1} << 20;

/// Elements of a value, and the bytes of a buffer that hold them. Variable `i` runs to
/// `extents[i]`.
struct Box {
  Value value = nullptr;
  std::vector<int64_t> extents;
  std::vector<Expr> index;
  Expr place;

  Box with(int variable, const Expr& replacement, int64_t extent) const {
    const std::map<int, Expr> change = {{variable, replacement}};
    Box box{value, extents, index, place.substitute(change)};
    box.extents[variable] = extent;
    for (Expr& position : box.index) position = position.substitute(change);
    return box;
  }

  Box slice(int variable, int64_t first, int64_t end) const {
    return with(variable, Expr::variable(variable, end - first) + first, end - first);
  }
};

using Boxes = std::vector<Box>;

bool isAffine(const Expr& expr) {
  return std::ranges::all_of(expr.terms(), [](const Monomial& term) {
    return term.factors.size() == 1 && term.factors[0]->kind == Atom::Kind::Variable;
  });
}

struct Range {
  int64_t low;
  int64_t high;

  /// 1 if nothing in it is negative, -1 if everything is, and otherwise 0.
  int sign() const { return static_cast<int>(low >= 0) - static_cast<int>(high < 0); }
};

Range rangeOf(const Expr& affine, const Box& box) {
  Range range{affine.offset(), affine.offset()};
  for (const Monomial& term : affine.terms()) {
    const int64_t reach = term.coefficient * (box.extents[term.factors[0]->id] - 1);
    (reach < 0 ? range.low : range.high) += reach;
  }
  return range;
}

/// Two parts that are closer to having one sign of `affine` each. It has both signs in the box.
Boxes cutBySign(const Box& box, const Expr& affine) {
  const Monomial& steepest = *std::ranges::max_element(
      affine.terms(), {}, [](const Monomial& term) { return std::abs(term.coefficient); });
  const int variable = steepest.factors[0]->id;
  const Range rest = rangeOf(affine.substitute({{variable, 0}}), box);
  const auto signAt = [&](int64_t position) {
    const int64_t shift = steepest.coefficient * position;
    return Range{rest.low + shift, rest.high + shift}.sign();
  };
  int64_t cut = 1;
  for (int64_t last = signAt(0) == 0 ? 1 : box.extents[variable] - 1; cut < last;) {
    const int64_t middle = std::midpoint(cut, last);
    if (signAt(middle) == signAt(0)) {
      cut = middle + 1;
    } else {
      last = middle;
    }
  }
  return {box.slice(variable, 0, cut), box.slice(variable, cut, box.extents[variable])};
}

/// Makes two variables of one along which the remainder repeats, or else cuts at a multiple.
Boxes cutForDivision(const Box& box, const Expr& affine, int64_t divisor) {
  for (const Monomial& term : affine.terms()) {
    const int variable = term.factors[0]->id;
    const int64_t extent = box.extents[variable];
    const int64_t period = divisor / std::gcd(term.coefficient, divisor);
    if (period == 1 || extent <= period) continue;
    const int64_t periods = extent / period;
    const Expr inner = Expr::variable(static_cast<int>(box.extents.size()), period);
    Boxes parts = {box.with(variable, Expr::variable(variable, periods) * period + inner, periods)};
    parts[0].extents.push_back(period);
    if (extent % period != 0) parts.push_back(box.slice(variable, periods * period, extent));
    return parts;
  }
  const Expr past = affine - (floorDiv(rangeOf(affine, box).low, divisor) + 1) * divisor;
  return rangeOf(past, box).sign() == 0 ? cutBySign(box, past) : Boxes();
}

/// Parts in which `expr` is closer to being affine, or none if there is no way.
Boxes cutToSimplify(const Box& box, const Expr& expr) {
  std::optional<Atom> innermost;
  expr.forEachAtom([&](const Atom& atom) {
    const bool combines = atom.kind != Atom::Kind::Variable && atom.kind != Atom::Kind::Symbol;
    if (!innermost && combines && isAffine(atom.a) && isAffine(atom.b)) innermost = atom;
  });
  if (!innermost) return {};
  if (innermost->kind == Atom::Kind::Div) {
    const int64_t divisor = innermost->b.constant().value_or(0);
    return divisor > 0 ? cutForDivision(box, innermost->a, divisor) : Boxes();
  }
  const Expr difference = innermost->a - innermost->b;
  return rangeOf(difference, box).sign() == 0 ? cutBySign(box, difference) : Boxes();
}

/// Through the insertion of one block, as in a concatenation.
Boxes throughScatter(Box box) {
  const Value scatter = box.value;
  const Value updates = scatter->operands[1];
  if (scatter->as<prim::Scatter>()->combine || updates->rank() != scatter->rank()) return {};
  const std::vector<Expr> axes = axisVariables(updates->sizes());
  std::vector<Expr> inside;
  std::vector<Expr> margins;
  for (int axis = 0; axis < scatter->rank(); ++axis) {
    const std::optional<Expr> position = asIndex(scatter->operands[axis + 2]);
    const std::optional<int64_t> start =
        position ? (*position - axes[axis]).constant() : std::nullopt;
    if (!start || *start < 0) return {};
    if (!provablyLessEqual(updates->size(axis) + *start, scatter->size(axis))) return {};
    inside.push_back(box.index[axis] - *start);
    margins.insert(margins.end(), {inside.back(), updates->size(axis) - 1 - inside.back()});
  }
  const auto signOf = [&](const Expr& margin) { return rangeOf(margin, box).sign(); };
  if (std::ranges::find(margins, -1, signOf) != margins.end()) {
    box.value = scatter->operands[0];
    return {box};
  }
  const auto straddled = std::ranges::find(margins, 0, signOf);
  if (straddled != margins.end()) return cutBySign(box, *straddled);
  return {{updates, box.extents, inside, box.place}};
}

/// The same elements in an operand, or parts of the box. None if the node computes them.
Boxes stepBack(Box box) {
  const Value value = box.value;
  if (value->is<prim::Scatter>()) return throughScatter(std::move(box));
  const auto* map = value->as<prim::Map>();
  if (const auto* view = value->as<prim::View>()) {
    box.index = atIndex(view->index, box.index);
  } else if (map != nullptr && map->op == ScalarOp::Cast && value->dtype() == DType::F32 &&
             value->operands[0]->dtype() == DType::BF16) {
    box.place = box.place + 2;  // the upper half of the float
  } else if (!value->is<prim::Copy>()) {
    return {};
  }
  box.value = value->operands[0];
  return {std::move(box)};
}

Remnant remnantOf(const Box& box, const Graph::Input& weight) {
  const int bytes = byteSize(weight.type.dtype);
  const Expr origin = dot(box.index, weight.strides) * bytes;
  Remnant remnant{.bytes = static_cast<uint8_t>(bytes),
                  .weightOffset = origin.offset(),
                  .preparedOffset = box.place.offset()};
  // A variable that the origin lacks only repeats elements, as the padding of a panel does.
  for (const Monomial& term : origin.terms()) {
    const int variable = term.factors[0]->id;
    const int64_t stride = box.place.stride(variable).value_or(0).offset();
    remnant.axes.push_back({box.extents[variable], term.coefficient, stride});
  }
  std::ranges::stable_sort(remnant.axes, std::greater(), &Remnant::Axis::preparedStride);
  return remnant;
}

/// Adds what the buffer holds of each input to `found`.
void trace(const Graph& graph, Box whole, uint32_t buffer,
           std::vector<std::vector<Remnant>>& found) {
  Boxes pending = {std::move(whole)};
  for (int cuts = 0; !pending.empty() && cuts < kMostCuts;) {
    Box box = std::move(pending.back());
    pending.pop_back();
    const auto* input = box.value->as<prim::Input>();
    const auto crooked = std::ranges::find_if_not(box.index, isAffine);
    if (input != nullptr && crooked == box.index.end()) {
      found[input->position].push_back(remnantOf(box, graph.inputs[input->position]));
      found[input->position].back().prepared = buffer;
      continue;
    }
    const bool isCrooked = crooked != box.index.end();
    const Boxes parts = isCrooked ? cutToSimplify(box, *crooked) : stepBack(std::move(box));
    if (isCrooked || parts.size() > 1) ++cuts;
    pending.insert(pending.end(), parts.begin(), parts.end());
  }
}

/// Adds the stretches of the weight that the remnant covers, unless there are too many.
bool addRuns(Remnant remnant, std::vector<std::pair<int64_t, int64_t>>& runs) {
  for (Remnant::Axis& axis : remnant.axes) {
    remnant.weightOffset += std::min<int64_t>(axis.weightStride, 0) * (axis.size - 1);
    axis.weightStride = std::abs(axis.weightStride);
  }
  std::ranges::sort(remnant.axes, {}, &Remnant::Axis::weightStride);
  int64_t length = remnant.bytes;
  std::vector<int64_t> starts = {remnant.weightOffset};
  for (const Remnant::Axis& axis : remnant.axes) {
    if (axis.weightStride <= length) {
      length += axis.weightStride * (axis.size - 1);
      continue;
    }
    const int64_t count = std::ssize(starts);
    if (axis.size > (kMostRuns - std::ssize(runs)) / count) return false;
    for (int64_t i = 0; i < count * (axis.size - 1); ++i) {
      starts.push_back(starts[i] + axis.weightStride);
    }
  }
  for (const int64_t start : starts) runs.emplace_back(start, start + length);
  return true;
}

/// If the remnants cover as many bytes as the elements take, the weight is also dense.
bool coverAll(const std::vector<Remnant>& remnants, const TensorType& type) {
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (const Remnant& remnant : remnants) {
    if (!addRuns(remnant, runs)) return false;
  }
  std::ranges::sort(runs);
  int64_t covered = 0;
  for (const auto& [start, end] : runs) {
    if (start > covered) return false;
    covered = std::max(covered, end);
  }
  return product(type.sizes) * byteSize(type.dtype) == covered;
}

/// By buffer, the value that it is left with. Scatters write in place, and other values alias it.
std::map<int, Value> finalContents(const Graph& graph, const kernel::Plan& plan) {
  std::map<int, Value> contents;
  for (const auto& node : graph.nodes) {
    if (!plan.isStored(node.get())) continue;
    Value& value = contents[plan.storageOf(node.get()).buffer];
    if (value == nullptr || node->is<prim::Scatter>()) value = node.get();
  }
  return contents;
}

}  // namespace

std::vector<Remnant> findRemnants(const Graph& graph, const kernel::Plan& plan,
                                  const std::map<int, uint32_t>& prepared,
                                  const runtime::Program& program) {
  std::vector<std::vector<Remnant>> found(graph.inputs.size());
  const std::map<int, Value> contents = finalContents(graph, plan);
  for (const auto& [buffer, position] : prepared) {
    const Value value = contents.at(buffer);
    Box whole{value,
              {},
              axisVariables(value->sizes()),
              plan.storageOf(value).offset * byteSize(value->dtype())};
    for (const Expr& size : value->sizes()) whole.extents.push_back(size.offset());
    if (product(value->sizes()) == 0 || !isAffine(whole.place)) continue;
    trace(graph, std::move(whole), position, found);
  }

  const std::vector<runtime::WeightUse> uses = runtime::weightUses(program);
  std::vector<Remnant> remnants;
  uint32_t weights = 0;
  for (size_t input = 0; input < found.size(); ++input) {
    if (!graph.inputs[input].weight) continue;
    const uint32_t weight = weights++;
    if (uses[weight] != runtime::WeightUse::ToPrepare) continue;
    if (!coverAll(found[input], graph.inputs[input].type)) continue;
    for (Remnant& remnant : found[input]) {
      remnant.weight = weight;
      remnants.push_back(std::move(remnant));
    }
  }
  return remnants;
}

}  // namespace ferrule

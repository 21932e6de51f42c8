#include <algorithm>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace ferrule::passes {
namespace {

/// The fewest elements that the first step folds into one.
constexpr int64_t kPiece = 32;
constexpr int64_t kShortestSplit = 8 * kPiece;

/// How far a step along the axis moves in the view's source, if that is stored row-major.
int64_t typicalStep(Value view, int axis) {
  const Expr offset = dot(view->as<prim::View>()->index, denseStrides(view->operands[0]->sizes()));
  return std::abs(offset.substitute({{axis, 1}}).hint() - offset.hint());
}

/// Whether the axis lies outside one of the first `kept` ones.
bool isOuter(Value view, int axis, int kept) {
  return std::ranges::any_of(axisRange(0, kept), [&](int other) {
    const int64_t step = typicalStep(view, other);
    return step != 0 && step < typicalStep(view, axis);
  });
}

int64_t countFrom(Value value, int axis) {
  return product({value->sizes().begin() + axis, value->sizes().end()}).hint();
}

/// Cuts the axis in two. The last piece is filled up with elements that change nothing.
Value inPieces(GraphBuilder& builder, Value source, int axis, ScalarOp op, int64_t piece) {
  const Expr& length = source->size(axis);
  Shape sizes = source->sizes();
  sizes[axis] = piece;
  sizes.insert(sizes.begin() + axis, ceilDiv(length, piece));
  if (exactDiv(length, piece)) return builder.reshape(source, sizes);
  std::vector<Expr> index = axisVariables(sizes);
  const Expr position = index[axis] * piece + index[axis + 1];
  index.erase(index.begin() + axis);
  index[axis] = min(position, length - 1);
  const Value inside =
      builder.map(ScalarOp::Less, {builder.index(position, sizes), builder.index(length, sizes)});
  const Value filler = builder.constant(identity(op, source->dtype()), source->dtype(), sizes);
  return builder.map(ScalarOp::Select, {inside, builder.view(source, sizes, index), filler});
}

Value split(GraphBuilder& builder, const Node& node, const std::vector<Value>& operands) {
  const auto* reduce = node.as<prim::Reduce>();
  if (reduce == nullptr || !operands[0]->is<prim::View>()) return nullptr;
  Value source = operands[0];
  const int kept = node.rank();
  const auto outer = [&](int axis) { return isOuter(operands[0], axis, kept); };
  const bool across = std::ranges::any_of(axisRange(kept, source->rank()), outer);
  if (!across || countFrom(source, kept) < kShortestSplit) return nullptr;
  int first = kept;  // of the axes that the first step folds
  while (countFrom(source, first + 1) >= kPiece) ++first;
  if (source->size(first).hint() >= kShortestSplit && outer(first)) {
    source = inPieces(builder, source, first++, reduce->op, kPiece);
  }
  const Value pieces = builder.reduce(reduce->op, source, axisRange(first, source->rank()));
  return builder.reduce(reduce->op, pieces, axisRange(kept, first));
}

Value splitRow(GraphBuilder& builder, const Node& node, const std::vector<Value>& operands) {
  constexpr int64_t kRowPiece = 4096;
  constexpr int64_t kEnoughRows = 256;
  const auto* reduce = node.as<prim::Reduce>();
  if (reduce == nullptr || countFrom(&node, 0) >= kEnoughRows) return nullptr;
  const int kept = node.rank();
  if (countFrom(operands[0], kept) < 4 * kRowPiece) return nullptr;
  Shape sizes = node.sizes();
  sizes.push_back(product({operands[0]->sizes().begin() + kept, operands[0]->sizes().end()}));
  const Value rows = builder.reshape(operands[0], sizes);
  const Value pieces = inPieces(builder, rows, kept, reduce->op, kRowPiece);
  return builder.reduce(reduce->op, builder.reduce(reduce->op, pieces, {kept + 1}), {kept});
}

}  // namespace

Graph splitReductions(const Graph& graph) { return rewrite(graph, split); }

Graph splitLongRows(const Graph& graph) { return rewrite(graph, splitRow); }

}  // namespace ferrule::passes

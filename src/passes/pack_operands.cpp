#include "graph/analysis.h"
#include "passes/passes.h"
#include "passes/rewrite.h"
#include "passes/shared_matrix.h"
#include "passes/winograd_weights.h"

namespace ferrule::passes {
namespace {

/// The depthwise schedule unrolls the taps of the last axis.
constexpr int64_t kMostUnrolledTaps = 64;

Value contiguousRows(GraphBuilder& builder, Value value, bool orColumns = false) {
  return builder.add(prim::Copy{true, orColumns}, {value}, value->type);
}

bool hasFixedSizes(Value matrix) {
  return matrix->size(0).constant() && matrix->size(1).constant();
}

/// [..., K, N] as [..., panels, K, lanes], by words. The last panel repeats the last column.
Value packPanels(GraphBuilder& builder, Value matrix) {
  const int lanes = panelLanes(sumType(matrix->dtype()));
  const int64_t word = wordElements(matrix->dtype());
  Shape sizes(matrix->sizes().begin(), matrix->sizes().end() - 2);
  const size_t panel = sizes.size();
  sizes.insert(sizes.end(),
               {ceilDiv(matrix->size(-1), lanes), floorDiv(matrix->size(-2), word), lanes * word});
  std::vector<Expr> index = axisVariables(sizes);
  index[panel + 1] = index[panel + 1] * word + mod(index.back(), word);
  index.back() = min(index[panel] * lanes + floorDiv(index.back(), word), matrix->size(-1) - 1);
  index.erase(index.begin() + static_cast<ptrdiff_t>(panel));
  return builder.copy(builder.view(matrix, sizes, index));
}

Value packMatmul(GraphBuilder& builder, const Node& node, Value a, Value b, bool frozen) {
  const Value matrix = sharedMatrix(builder, b);
  if (matrix == nullptr) return builder.matmul(contiguousRows(builder, a, /*orColumns=*/true), b);
  const Expr rows = product({node.sizes().begin(), node.sizes().end() - 1});
  const bool packed = (frozen || isNarrow(b->dtype())) && hasFixedSizes(matrix);
  const Value left =
      contiguousRows(builder, builder.reshape(a, {rows, a->size(-1)}), /*orColumns=*/!packed);
  const Value right = packed ? packPanels(builder, matrix) : matrix;
  const Value result =
      builder.add(prim::Matmul{packed}, {left, right}, {node.dtype(), {rows, node.size(-1)}});
  return builder.reshape(result, node.sizes());
}

Value arrangeMatmul(GraphBuilder& builder, const Node& node, Value a, Value b, bool frozen) {
  const auto eitherWay = [&](Value value) { return contiguousRows(builder, value, true); };
  const Value matrix = sharedMatrix(builder, b);
  if (matrix == nullptr) return builder.matmul(eitherWay(a), eitherWay(b));
  const Expr rows = product({node.sizes().begin(), node.sizes().end() - 1});
  const Value left = eitherWay(builder.reshape(a, {rows, a->size(-1)}));
  const bool fixed = frozen && hasFixedSizes(matrix);
  const Value right = fixed ? contiguousRows(builder, matrix) : eitherWay(matrix);
  return builder.reshape(builder.matmul(left, right), node.sizes());
}

Value packOrArrangeMatmul(GraphBuilder& builder, const Node& node, Value a, Value b, bool frozen) {
  const Value matrix = frozen ? sharedMatrix(builder, b) : nullptr;
  const bool fixed = matrix != nullptr && hasFixedSizes(matrix);
  return (fixed ? packMatmul : arrangeMatmul)(builder, node, a, b, frozen);
}

bool isDepthwise(Value weight) {
  return weight->size(-2) == 1 && weight->size(-1) == 1 && weight->size(0) != 1;
}

/// [taps, groups]
Value depthwiseWeight(GraphBuilder& builder, Value weight) {
  const Expr taps = product({weight->sizes().begin() + 1, weight->sizes().end()});
  return builder.copy(builder.permute(builder.reshape(weight, {weight->size(0), taps}), {1, 0}));
}

Value arrangeConvolution(GraphBuilder& builder, const Node& node, Value input, Value weight,
                         bool /*frozen*/) {
  prim::Convolution conv = *node.as<prim::Convolution>();
  conv.packed = conv.depthwise = isDepthwise(weight);
  const Value arranged = conv.depthwise ? depthwiseWeight(builder, weight) : builder.copy(weight);
  return builder.add(conv, {contiguousRows(builder, input), arranged}, node.type);
}

Value packConvolution(GraphBuilder& builder, const Node& node, Value input, Value weight,
                      bool frozen) {
  prim::Convolution conv = *node.as<prim::Convolution>();
  conv.packed = true;
  conv.depthwise = isDepthwise(weight) && conv.taps.back() <= kMostUnrolledTaps;
  const Expr& groups = weight->size(0);
  const Expr depth = product({weight->sizes().begin() + 1, weight->sizes().end() - 1});
  const Value packed =
      conv.depthwise
          ? depthwiseWeight(builder, weight)
          : packPanels(builder, builder.reshape(weight, {groups, depth, weight->size(-1)}));
  std::vector<Value> operands = {contiguousRows(builder, input), packed};
  if (suitsWinograd(node, frozen)) {
    operands.push_back(packPanels(builder, winogradWeights(builder, weight)));
  }
  return builder.add(conv, operands, node.type);
}

Value packAttention(GraphBuilder& builder, const Node& node, std::vector<Value> operands) {
  for (int i = 0; i < 3; ++i) operands[i] = contiguousRows(builder, operands[i]);
  if (operands.size() == 4) {
    const auto* mask = operands[3]->as<prim::Constant>();
    const Scalar open = operands[3]->dtype() == DType::Bool ? Scalar(1) : Scalar(0.0);
    if (mask != nullptr && mask->value == open) operands.pop_back();
  }
  return builder.add(node.primitive, operands, node.type);
}

/// The dense operands come last, from `firstDense` on.
Value packSparse(GraphBuilder& builder, const Node& node, std::vector<Value> operands,
                 size_t firstDense) {
  for (size_t i = firstDense; i < operands.size(); ++i) {
    operands[i] = contiguousRows(builder, operands[i]);
  }
  return builder.add(node.primitive, operands, node.type);
}

using Pack = Value (*)(GraphBuilder&, const Node&, Value, Value, bool frozen);

Graph packAll(const Graph& graph, Pack matmul, Pack convolution) {
  const std::vector<Known> known = whenKnown(graph);
  return rewrite(graph, [&](GraphBuilder& builder, const Node& node, const auto& operands) {
    if (node.is<prim::Matmul, prim::Convolution>()) {
      // A weight that is broadcast over a symbolic batch is still a weight.
      const Value b = node.operands[1];
      const Value stored = b->is<prim::View>() ? b->operands[0] : b;
      const auto pack = node.is<prim::Matmul>() ? matmul : convolution;
      return pack(builder, node, operands[0], operands[1], known[stored->id] != Known::AtCall);
    }
    if (node.is<prim::SparseMatmul>()) return packSparse(builder, node, operands, 3);
    if (node.is<prim::SampledMatmul>()) return packSparse(builder, node, operands, 2);
    return node.is<prim::Attention>() ? packAttention(builder, node, operands) : nullptr;
  });
}

}  // namespace

Graph packOperands(const Graph& graph) { return packAll(graph, packMatmul, packConvolution); }

Graph arrangeOperands(const Graph& graph, bool packsWeights) {
  return packAll(graph, packsWeights ? packOrArrangeMatmul : arrangeMatmul, arrangeConvolution);
}

}  // namespace ferrule::passes

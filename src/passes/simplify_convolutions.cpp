#include <algorithm>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace ferrule::passes {
namespace {

/// Below this many channels, the loop over one tap is mostly overhead.
constexpr int64_t kFewChannels = 16;

/// Whether every window lies inside the input along this spatial axis.
bool staysInside(const Node& node, const prim::Convolution& conv, int axis) {
  const Expr reach =
      (node.size(axis + 1) - 1) * conv.stride[axis] + (conv.taps[axis] - 1) * conv.dilation[axis];
  return conv.padding[axis] == 0 && provablyLessEqual(reach + 1, node.operands[0]->size(axis + 1));
}

bool isPointwise(const Node& node, const prim::Convolution& conv) {
  for (int axis = 0; axis < node.rank() - 2; ++axis) {
    if (conv.taps[axis] != 1 || !staysInside(node, conv, axis)) return false;
  }
  return true;
}

Value asMatmul(GraphBuilder& builder, const Node& node, Value input, Value weight) {
  const auto& conv = *node.as<prim::Convolution>();
  for (int axis = 0; axis < node.rank() - 2; ++axis) {
    input = builder.slice(input, axis + 1, 0, node.size(axis + 1), conv.stride[axis]);
  }
  const Expr pixels = product({node.sizes().begin(), node.sizes().end() - 1});
  const Value rows = builder.reshape(input, {pixels, input->size(-1)});
  const Value matrix = builder.reshape(weight, {input->size(-1), node.size(-1)});
  return builder.reshape(builder.matmul(rows, matrix), node.sizes());
}

/// The input with `before` zeros ahead of its last spatial axis, cut or padded to `width`.
Value padWidth(GraphBuilder& builder, Value input, int64_t before, const Expr& width) {
  const int axis = input->rank() - 2;
  Shape sizes = input->sizes();
  sizes[axis] = width;
  std::vector<Expr> index = axisVariables(sizes);
  const Expr position = index[axis] - before;
  index[axis] = clamp(position, 0, input->size(axis) - 1);
  const Value inside = builder.map(
      ScalarOp::Equal, {builder.index(position, sizes), builder.index(index[axis], sizes)});
  const Value zero = builder.constant(0, input->dtype(), sizes);
  const Value moved = builder.view(input, sizes, index);
  return index[axis] == position ? moved : builder.map(ScalarOp::Select, {inside, moved, zero});
}

/// In channels-last memory the taps along the width are adjacent, so they can count as channels.
Value mergeTapsIntoChannels(GraphBuilder& builder, const Node& node, Value input, Value weight) {
  prim::Convolution conv = *node.as<prim::Convolution>();
  const int axis = node.rank() - 2;
  const int64_t taps = conv.taps.back();
  const Expr& channels = input->size(-1);
  const Expr width = (node.size(axis) - 1) * conv.stride.back() + taps;
  const Value padded = builder.copy(padWidth(builder, input, conv.padding.back(), width));

  Shape sizes = padded->sizes();
  sizes[axis] = node.size(axis);
  sizes.back() = channels * taps;
  std::vector<Expr> index = axisVariables(sizes);
  index[axis] = index[axis] * conv.stride.back() + floorDiv(index.back(), channels);
  index.back() = mod(index.back(), channels);
  const Value windows = builder.view(padded, sizes, index);

  Shape weightSizes = weight->sizes();
  weightSizes[axis] = 1;
  weightSizes[axis + 1] = channels * taps;
  conv.taps.back() = conv.stride.back() = 1;
  conv.padding.back() = 0;
  return builder.add(conv, {windows, builder.reshape(weight, weightSizes)}, node.type);
}

Value simplify(GraphBuilder& builder, const Node& node, const std::vector<Value>& operands) {
  const auto* conv = node.as<prim::Convolution>();
  if (conv == nullptr || operands[1]->size(0) != 1) return nullptr;
  if (isPointwise(node, *conv)) return asMatmul(builder, node, operands[0], operands[1]);
  const bool narrow = provablyLessEqual(operands[0]->size(-1) + 1, kFewChannels);
  if (narrow && conv->taps.back() > 1 && conv->dilation.back() == 1) {
    return mergeTapsIntoChannels(builder, node, operands[0], operands[1]);
  }
  return nullptr;
}

}  // namespace

Graph simplifyConvolutions(const Graph& graph) { return rewrite(graph, simplify); }

}  // namespace ferrule::passes

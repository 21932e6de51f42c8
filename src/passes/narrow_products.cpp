#include <algorithm>

#include "graph/analysis.h"
#include "passes/passes.h"
#include "passes/quantize.h"
#include "passes/rewrite.h"
#include "passes/shared_matrix.h"

namespace ferrule::passes {
namespace {

using ops::Tensor;

/// With less depth or fewer columns, narrowing costs more time than it saves.
constexpr int64_t kLeastSide = 16;

bool isWorthNarrowing(Value weight) {
  const auto fixed = [](const Expr& size) { return size.constant().has_value(); };
  return std::ranges::all_of(weight->sizes(), fixed) && weight->size(-2).offset() >= kLeastSide &&
         weight->size(-1).offset() >= kLeastSide;
}

bool isCast(Value value) {
  const auto* map = value->as<prim::Map>();
  return map != nullptr && map->op == ScalarOp::Cast;
}

/// The BF16 elements that the value only widens, or null.
Value beforeWidening(GraphBuilder& builder, Value value) {
  if (const auto* view = value->as<prim::View>()) {
    const Value source = beforeWidening(builder, value->operands[0]);
    return source != nullptr ? builder.view(source, value->sizes(), view->index) : nullptr;
  }
  return isCast(value) && value->operands[0]->dtype() == DType::BF16 ? value->operands[0] : nullptr;
}

class Narrower {
 public:
  Narrower(const Graph& graph, const NarrowLeft& left)
      : precision_(graph.precision), known_(whenKnown(graph)), left_(left) {}

  Value operator()(GraphBuilder& builder, const Node& node,
                   const std::vector<Value>& operands) const {
    if (!node.is<prim::Matmul, prim::Convolution>() || node.dtype() != DType::F32) return nullptr;
    if (!isWeight(node.operands[1]) || !isActivation(node.operands[0])) return nullptr;
    if (precision_ == Precision::Model && (beforeWidening(builder, operands[0]) == nullptr ||
                                           beforeWidening(builder, operands[1]) == nullptr)) {
      return nullptr;
    }
    const Tensor x(builder, operands[0]);
    return node.is<prim::Matmul>() ? matmul(node, x, operands[1])
                                   : convolution(node, x, x.with(operands[1]));
  }

 private:
  bool isActivation(Value value) const {
    return known_[(value->is<prim::View>() ? value->operands[0] : value)->id] == Known::AtCall;
  }

  /// Live weights are arguments. They are narrowed at each call, and so only if the user asks.
  bool isWeight(Value value) const {
    while (value->is<prim::View>() || isCast(value)) value = value->operands[0];
    return known_[value->id] == Known::WithWeights ||
           (precision_ != Precision::Model && value->is<prim::Input>());
  }

  static Tensor rounded(const Tensor& x) {
    const Value exact = beforeWidening(x.builder(), x.value());
    return exact != nullptr ? x.with(exact) : x.cast(DType::BF16);
  }

  bool quantizes(const Expr& depth) const {
    return precision_ == Precision::Int8 && depth.offset() <= kMostQuantizedDepth;
  }

  Value matmul(const Node& node, const Tensor& x, Value right) const {
    const Value matrix = sharedMatrix(x.builder(), right);
    if (matrix == nullptr || !isWorthNarrowing(matrix) || x.size(-1) != matrix->size(0)) {
      return nullptr;
    }
    const Tensor weight = x.with(matrix);
    const Tensor rows = x.reshape({product({x.sizes().begin(), x.sizes().end() - 1}), x.size(-1)});
    if (quantizes(weight.size(0))) {
      return quantizedMatmul(rows, weight, left_.ofInt8).reshape(node.sizes()).value();
    }
    const Tensor a = padDepth(rounded(rows).cast(left_.ofBF16), 1, DType::BF16);
    const Tensor b = padDepth(rounded(weight), 0, DType::BF16);
    const Value sums = x.builder().add(prim::Matmul{}, {a.value(), b.value()},
                                       {DType::F32, {a.size(0), b.size(1)}});
    return x.builder().reshape(sums, node.sizes());
  }

  Value convolution(const Node& node, const Tensor& x, const Tensor& weight) const {
    if (!isWorthNarrowing(weight.value()) || !x.size(-1).constant()) return nullptr;
    const auto& conv = *node.as<prim::Convolution>();
    const int64_t channels = weight.size(-2).offset();
    const bool crops = std::ranges::any_of(conv.padding, [](int64_t count) { return count < 0; });
    if (quantizes(floorDiv(product(weight.sizes()), weight.size(-1)))) {
      if (weight.size(0) != 1 || channels % depthUnit(DType::I8) != 0 || crops) return nullptr;
      return quantizedConvolution(conv, x, weight, node.sizes(), left_.ofInt8).value();
    }
    if (channels % depthUnit(DType::BF16) != 0) return nullptr;
    return x.builder().add(conv, {rounded(x).cast(left_.ofBF16).value(), rounded(weight).value()},
                           node.type);
  }

  Precision precision_;
  std::vector<Known> known_;
  NarrowLeft left_;
};

}  // namespace

Graph narrowProducts(const Graph& graph, const NarrowLeft& left) {
  return rewrite(graph, Narrower(graph, left));
}

}  // namespace ferrule::passes

// The typing rules of the primitives. Symbolic sizes are rejected only where they provably differ.
#include <algorithm>

#include "graph/graph.h"
#include "graph/recurrence.h"
#include "graph/scopes.h"
#include "graph/sparse_product.h"
#include "support/error.h"

namespace ferrule {
namespace {

bool agree(const Shape& a, const Shape& b) { return std::ranges::equal(a, b, mayEqual); }

Shape leading(Value value, int dropped) {
  return {value->sizes().begin(), value->sizes().end() - std::min(dropped, value->rank())};
}

class NodeVerifier {
 public:
  explicit NodeVerifier(const Node& node) : node_(node) {}

  void operator()(const prim::Input&) const { takes(0); }
  void operator()(const prim::Constant&) const { takes(0); }
  void operator()(const prim::Undefined&) const { takes(0); }

  void operator()(const prim::Index& index) const {
    takes(0);
    require(node_.dtype() == DType::I64, "an index is i64");
    usesOwnAxes(index.value);
  }

  void operator()(const prim::Map& map) const {
    takes(arity(map.op));
    const DType dtype = node_.operands.back()->dtype();
    require(accepts(map.op, dtype), "the operation does not take this dtype");
    for (size_t i = 0; i < node_.operands.size(); ++i) {
      matches(i, map.op == ScalarOp::Select && i == 0 ? DType::Bool : dtype, node_.sizes());
    }
    if (map.op == ScalarOp::Bitcast) {
      const DType to = node_.dtype();
      return require(accepts(map.op, to) && byteSize(to) == byteSize(dtype), "wrong result dtype");
    }
    const DType result = isComparison(map.op) ? DType::Bool : dtype;
    require(map.op == ScalarOp::Cast || node_.dtype() == result, "wrong result dtype");
  }

  void operator()(const prim::Check&) const {
    takes(2);
    matches(0, node_.dtype(), node_.sizes());
    matches(1, DType::Bool, node_.sizes());
  }

  void operator()(const prim::View& view) const {
    takes(1);
    require(view.index.size() == operand(0)->sizes().size(), "one index per source axis");
    keepsDType(0);
    for (const Expr& index : view.index) usesOwnAxes(index);
  }

  void operator()(const prim::Gather&) const {
    indexed(1, node_.sizes());
    keepsDType(0);
  }

  void operator()(const prim::Scatter& scatter) const {
    require(node_.operands.size() >= 2, "a base and updates");
    indexed(2, operand(1)->sizes());
    matches(0, node_.dtype(), node_.sizes());
    keepsDType(1);
    if (scatter.combine) folds(*scatter.combine);
  }

  void operator()(const prim::Reduce& reduce) const {
    takes(1);
    keepsDType(0);
    require(reduce.axes > 0 && reduce.axes <= operand(0)->rank(), "axes out of range");
    require(agree(leading(operand(0), reduce.axes), node_.sizes()), "wrong result sizes");
    folds(reduce.op);
  }

  void operator()(const prim::Scan& scan) const {
    (*this)(prim::Copy{});
    require(node_.rank() > 0, "a scan needs an axis");
    folds(scan.op);
  }

  void operator()(const prim::Sort&) const {
    takes(1);
    require(node_.rank() > 0 && node_.dtype() == DType::I64, "a sort gives i64 along an axis");
    require(accepts(ScalarOp::Less, operand(0)->dtype()), "the keys cannot be compared");
    require(agree(operand(0)->sizes(), node_.sizes()), "wrong result sizes");
  }

  void operator()(const prim::Sweep& sweep) const {
    takes(operandCount(sweep.recurrence));
    require(node_.rank() >= 2 && node_.dtype() == DType::F64, "a sweep takes f64 matrices");
    matches(0, DType::F64, node_.sizes());
    keepsDType(node_.operands.size() - 1);
    require(agree(leading(node_.operands.back(), 2), leading(&node_, 2)), "batches differ");
  }

  void operator()(const prim::Copy&) const {
    takes(1);
    matches(0, node_.dtype(), node_.sizes());
  }

  void operator()(const prim::Matmul& matmul) const {
    takes(2);
    multiplies(2);
    require(agree(leading(operand(0), 1), leading(&node_, 1)), "rows differ");
    const Expr depth =
        operand(1)->size(-2) * (matmul.packed ? wordElements(operand(1)->dtype()) : 1);
    require(mayEqual(operand(0)->size(-1), depth), "inner sizes differ");
    if (matmul.packed) return;
    require(agree(leading(operand(1), 2), leading(&node_, 2)), "batches differ");
    require(mayEqual(operand(1)->size(-1), node_.size(-1)), "columns differ");
  }

  void operator()(const prim::Convolution& conv) const {
    takes(conv.packed && node_.operands.size() == 3 ? 3 : 2);
    multiplies(3);
    const size_t spatial = node_.rank() - 2;
    require(operand(0)->rank() == node_.rank(), "ranks differ");
    for (const auto* list : {&conv.taps, &conv.stride, &conv.padding, &conv.dilation}) {
      require(list->size() == spatial, "one attribute per spatial axis");
    }
    if (conv.packed) return;
    const Value weight = operand(1);
    require(weight->rank() == node_.rank() + 1, "wrong rank of weight");
    require(mayEqual(weight->size(0) * weight->size(-2), operand(0)->size(-1)), "channels differ");
    require(mayEqual(weight->size(0) * weight->size(-1), node_.size(-1)), "features differ");
  }

  void operator()(const prim::Attention&) const {
    require(node_.operands.size() == 3 || node_.operands.size() == 4, "q, k, v and a mask");
    contracts(2);
    keepsDType(2);
    require(agree(leading(operand(0), 1), leading(&node_, 1)), "queries differ");
    require(agree(leading(operand(1), 1), leading(operand(2), 1)), "keys and values differ");
    require(agree(leading(operand(1), 2), leading(&node_, 2)), "batches differ");
    require(mayEqual(operand(0)->size(-1), operand(1)->size(-1)), "head sizes differ");
    if (node_.operands.size() == 3) return;
    Shape scores = node_.sizes();
    scores.back() = operand(1)->size(-2);
    matches(3, operand(3)->dtype() == DType::Bool ? DType::Bool : node_.dtype(), scores);
  }

  void operator()(const prim::Owners&) const {
    takes(1);
    isIndexVector(0);
    require(node_.rank() == 1 && node_.dtype() == DType::I64, "owners are an i64 vector");
  }

  void operator()(const prim::SparseMatmul& matmul) const {
    require(node_.operands.size() == 2 || node_.operands.size() == 4, "two or four operands");
    require(node_.rank() == 4 && operand(1)->rank() == 4, "wrong rank");
    hasPositions(node_.size(0));
    folds(matmul.op);
    const Expr& entries = operand(1)->size(0);
    const Expr& depth = operand(1)->size(3);
    matches(1, node_.dtype(), {entries, node_.size(1), node_.size(2), depth});
    if (node_.operands.size() == 2) return require(depth == 1 && node_.size(3) == 1, "K, N not 1");
    isIndexVector(2);
    require(mayEqual(operand(2)->size(0), entries) && operand(3)->rank() == 4, "wrong sizes");
    matches(3, node_.dtype(), {operand(3)->size(0), node_.size(1), depth, node_.size(3)});
  }

  void operator()(const prim::SampledMatmul&) const {
    takes(4);
    require(accepts(ScalarOp::Fma, node_.dtype()), "f32 or f64 only");
    require(node_.rank() == 3 && operand(2)->rank() == 3 && operand(3)->rank() == 3, "wrong rank");
    hasPositions(operand(2)->size(0));
    isIndexVector(1);
    require(mayEqual(operand(1)->size(0), node_.size(0)), "counts differ");
    matches(2, node_.dtype(), {operand(2)->size(0), node_.size(1), operand(3)->size(2)});
    matches(3, node_.dtype(), {operand(3)->size(0), node_.size(2), operand(2)->size(2)});
  }

  void operator()(const prim::SparseProduct& product) const {
    const bool counts = product.phase == prim::ProductPhase::Count;
    takes(counts ? 5 : 7);
    for (size_t i = 0; i < 4; ++i) isIndexVector(i);
    if (counts) {
      require(node_.dtype() == DType::I64 && agree(node_.sizes(), operand(0)->sizes()),
              "one i64 count for each position");
      return matches(4, DType::I64, {});
    }
    require(node_.rank() == 1 && accepts(ScalarOp::Max, node_.dtype()), "wrong result type");
    matches(4, node_.dtype(), operand(1)->sizes());
    matches(5, node_.dtype(), operand(3)->sizes());
    matches(6, DType::I64, operand(0)->sizes());
  }

  void operator()(const prim::Byproduct&) const { takes(1); }

  void operator()(const prim::Coiterate& walk) const {
    require(!walk.layouts.empty() && node_.dtype() == DType::I64, "a walk gives i64");
  }

  void operator()(const prim::Assert&) const { takesInteger(); }
  void operator()(const prim::Measure&) const { takesInteger(); }
  void operator()(const prim::Begin&) const { takesInteger(); }
  void operator()(const prim::End&) const { takesInteger(); }
  void operator()(const prim::Assign&) const { (*this)(prim::Copy{}); }
  void operator()(const prim::Cell&) const { takes(0); }

 private:
  void takesInteger() const {
    takes(1);
    matches(0, DType::I64, {});
  }

  void isIndexVector(size_t i) const {
    const DType dtype = operand(i)->dtype();
    require(operand(i)->rank() == 1 && (dtype == DType::I32 || dtype == DType::I64),
            "positions and coordinates are vectors of i32 or i64");
  }

  void hasPositions(const Expr& rows) const {
    isIndexVector(0);
    require(mayEqual(operand(0)->size(0), rows + 1), "one position more than rows");
  }

  Value operand(size_t i) const { return node_.operands.at(i); }

  void require(bool condition, const char* rule) const {
    if (condition) return;
    std::vector<TensorType> types;
    types.reserve(node_.operands.size());
    for (const Value value : node_.operands) types.push_back(value->type);
    FERRULE_FAIL(node_.primitive, " (", join(types), ") -> ", node_.type, ": ", rule);
  }

  void takes(size_t count) const {
    require(node_.operands.size() == count, "wrong number of operands");
  }

  void keepsDType(size_t i) const {
    require(operand(i)->dtype() == node_.dtype(), "dtypes differ");
  }

  void matches(size_t i, DType dtype, const Shape& sizes) const {
    require(operand(i)->dtype() == dtype, "an operand has the wrong dtype");
    require(agree(operand(i)->sizes(), sizes), "an operand has the wrong sizes");
  }

  void indexed(size_t first, const Shape& sizes) const {
    require(!node_.operands.empty(), "no source");
    takes(first + operand(0)->rank());
    for (size_t i = first; i < node_.operands.size(); ++i) matches(i, DType::I64, sizes);
  }

  void folds(ScalarOp op) const {
    require(
        op == ScalarOp::Add || op == ScalarOp::Mul || op == ScalarOp::Min || op == ScalarOp::Max,
        "not a folding operation");
    require(accepts(op, node_.dtype()), "the operation does not take this dtype");
  }

  void contracts(int leastRank) const {
    require(accepts(ScalarOp::Fma, node_.dtype()), "f32 or f64 only");
    require(node_.rank() >= leastRank, "rank too low");
    keepsDType(0);
    keepsDType(1);
  }

  void multiplies(int leastRank) const {
    const DType left = operand(0)->dtype();
    const DType right = operand(1)->dtype();
    if (!isNarrow(right)) return contracts(leastRank);
    require(node_.rank() >= leastRank && operand(0)->rank() == node_.rank(), "wrong rank");
    require(node_.dtype() == sumType(right), "wrong result dtype");
    require(left == right || left == (right == DType::I8 ? DType::U8 : DType::F32),
            "dtypes differ");
    require(exactDiv(operand(0)->size(-1), depthUnit(right)).has_value(), "the depth is uneven");
  }

  void usesOwnAxes(const Expr& expr) const {
    expr.forEachAtom([&](const Atom& atom) {
      if (atom.kind != Atom::Kind::Variable) return;
      require(atom.id < node_.rank() && mayEqual(atom.a, node_.size(atom.id)),
              "a foreign variable");
    });
  }

  const Node& node_;
};

}  // namespace

void verify(const Node& node) { std::visit(NodeVerifier(node), node.primitive); }

void verify(const Graph& graph) {
  const auto definedBefore = [&](Value value, size_t position) {
    const auto id = static_cast<size_t>(value->id);
    FERRULE_CHECK(id < position && graph.nodes[id].get() == value, "%", id, " is not defined here");
  };
  for (const auto& node : graph.nodes) {
    for (const Value operand : node->operands) definedBefore(operand, node->id);
    verify(*node);
  }
  for (const Graph::Output& output : graph.outputs) {
    definedBefore(output.value, graph.nodes.size());
    FERRULE_CHECK(output.strides.size() == output.value->sizes().size(), "one stride per axis");
  }
  for (const Graph::Update& update : graph.updates) {
    definedBefore(update.value, graph.nodes.size());
    const Graph::Input& input = graph.inputs.at(update.input);
    FERRULE_CHECK(!input.weight && input.type.dtype == update.value->dtype() &&
                      agree(input.type.sizes, update.value->sizes()),
                  "a bad update of ", input.name);
  }
  if (const auto problem = findScopeProblem(graph)) FERRULE_FAIL(*problem);
}

}  // namespace ferrule

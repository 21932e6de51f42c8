// Appends nodes to a graph. It verifies each one, reuses identical ones and composes views.
#pragma once

#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"

namespace ferrule {

class GraphBuilder {
 public:
  explicit GraphBuilder(Graph& graph) : graph_(graph) {}

  Graph& graph() { return graph_; }
  /// The user's line that new nodes are attributed to.
  void setSource(std::string source) { source_ = std::move(source); }

  /// The general form, which the rest call.
  Value add(Primitive primitive, std::vector<Value> operands, TensorType type);

  Value input(int position);
  /// `value` is converted to `dtype`.
  Value constant(Scalar value, DType dtype, const Shape& sizes);
  Value undefined(DType dtype, const Shape& sizes);
  /// `value` is written in `axisVariables(sizes)` and symbols.
  Value index(const Expr& value, const Shape& sizes);

  /// Any operation but Cast. Nothing is broadcast or promoted.
  Value map(ScalarOp op, std::vector<Value> operands);
  Value cast(Value value, DType dtype);
  Value check(Value value, Value condition, std::string message);

  /// `index` has one expression per axis of `source`, written in `axisVariables(sizes)`.
  Value view(Value source, const Shape& sizes, std::vector<Expr> index);
  Value reshape(Value source, const Shape& sizes);
  /// Axis `i` of the result is axis `order[i]` of the source.
  Value permute(Value source, const std::vector<int>& order);
  /// Aligns the last axes and repeats those of size 1.
  Value broadcast(Value source, const Shape& sizes);
  Value slice(Value source, int axis, const Expr& start, const Expr& length, const Expr& step = 1);

  Value gather(Value source, const std::vector<Value>& indices);
  Value scatter(Value base, Value updates, const std::vector<Value>& indices, prim::Scatter how);
  /// The base with `base[index...] = updates`, where `index` is written in the updates' axis
  /// variables, stays in range and repeats no position.
  Value insert(Value base, Value updates, const std::vector<Expr>& index);
  Value concatenate(const std::vector<Value>& parts, int axis);

  /// Folds the given axes away; the others keep their order.
  Value reduce(ScalarOp op, Value source, const std::vector<int>& axes);
  Value scan(ScalarOp op, Value source, int axis);
  Value copy(Value source);
  Value matmul(Value a, Value b);

  /// Fails the call here unless the Bool of rank 0 is true.
  void require(Value condition, std::string message);
  /// Assumes `margin >= 0`. That is a guard, or a check as soon as its symbols are measured.
  void assume(const Expr& margin, const std::string& problem);
  /// Whether the size is a symbol that is waiting for its `measure`.
  bool isUnmeasured(const Expr& size) const;
  /// Makes `size` the I64 `value` of rank 0. If it is known already, the two must be equal.
  void measure(Value value, const Expr& size, const std::string& problem);
  /// A size that is the I64 `value` of rank 0, which must not be negative.
  Expr measure(Value value, int64_t hint);
  /// The nodes up to `end` run if the Bool of rank 0 is true, and again while `repeat` is.
  void begin(Value condition);
  void end(Value repeat);
  bool inRegion() const { return !regions_.empty(); }
  void assign(int cell, Value value);
  Value read(int cell, TensorType type);

 private:
  Value addEffect(std::unique_ptr<Node> node);
  /// Checks at run time that sizes which depend on data agree, or else that `a` is `exception`.
  void assumeEqual(const Expr& a, const Expr& b, std::optional<int64_t> exception = {});
  /// Whether the size depends on data or on a number of entries, and can be 0.
  bool mayVanish(const Expr& size) const;
  /// The same elements, with a zero in place of each of these axes that is empty.
  Value neverEmpty(Value source, const std::vector<int>& axes);
  /// The axes that can be empty while something of these sizes is read from the source.
  std::vector<int> vanishingAxes(Value source, const Shape& read) const;

  /// An existing or simpler value that equals the node, or null.
  Value simplify(const Primitive& primitive, const std::vector<Value>& operands,
                 const TensorType& type);
  Value simplifyView(Value source, const Shape& sizes, const std::vector<Expr>& index);
  Value simplifyMap(ScalarOp op, const std::vector<Value>& operands, const TensorType& type);
  Value simplifyIndexArithmetic(ScalarOp op, Value left, Value right);

  Graph& graph_;
  std::string source_;
  std::unordered_map<std::string, Value> known_;
  std::vector<int> regions_;  ///< the id of each open Begin
  std::set<int> measured_;
  std::unordered_map<Value, Expr> counts_;  ///< the size that each value was measured as
  std::vector<Signature::Guard> waiting_;   ///< assumptions about symbols not yet measured
};

}  // namespace ferrule

// One call of an operator, as its lowering sees it. It remembers which arguments were read, so
// that the importer can refuse a call instead of ignoring part of it.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ops/parser.h"
#include "ops/tensor.h"
#include "support/error.h"

namespace ferrule::ops {

/// Declines a call that is valid PyTorch. The reason is shown beside the operator and its line.
template <typename... Parts>
[[noreturn]] void refuse(const Parts&... reason) {
  throw Unsupported(concat(reason...));
}

/// The value of a size that the lowering needs at compile time; refuses if it varies.
int64_t fixed(const Expr& size, std::string_view what);

class SparseTensors;

class Call {
 public:
  using Name = std::string_view;

  /// `values` holds the graph's value for each of `graph.tensors` that is defined so far.
  Call(GraphBuilder& builder, const ParsedGraph& graph, const ParsedGraph::Call& text,
       std::span<const Value> values, SparseTensors* sparse = nullptr);

  GraphBuilder& builder() const { return builder_; }
  DType wideFloat() const { return graph_.wideFloat; }

  // The results, as declared.
  size_t resultCount() const { return text_.results.size(); }
  DType dtype(size_t result = 0) const;
  const Shape& sizes(size_t result = 0) const;
  int rank() const { return static_cast<int>(sizes().size()); }
  bool isUsed(size_t result) const;
  const ParsedGraph::Tensor& result(size_t position) const;

  /// The graph's sparse tensors, if this operator may read and define them.
  SparseTensors& sparse() const;
  /// The tensors, dense or sparse, that an argument is or lists.
  std::vector<TensorId> ids(Name name);
  TensorId resultId(size_t position) const;
  Tensor valueOf(TensorId id) const;

  /// Whether this overload has the argument. It does not count as reading it.
  bool declares(Name name) const;
  /// Whether this overload has the argument and it is not `none`.
  bool has(Name name);
  /// Accepts any value of arguments that cannot affect the result.
  void ignore(std::initializer_list<Name> names);
  /// Refuses any device, layout or pinning but the plain ones. Values have no memory format.
  void readTensorOptions();

  Tensor tensor(Name name);
  std::vector<Tensor> tensors(Name name);
  std::vector<std::optional<Tensor>> optionalTensors(Name name);
  /// A tensor or a number, cast to `dtype`.
  Tensor tensor(Name name, DType dtype);
  /// A tensor or a number, cast to `dtype` and widened for arithmetic.
  Tensor operand(Name name, DType dtype) { return tensor(name, dtype).widen(); }
  /// The same, promoted to the result's dtype.
  Tensor operand(Name name) { return operand(name, dtype()); }
  /// A tensor or a number in the dtype of the result's arithmetic, never rounded to a half type.
  Tensor coefficient(Name name) { return tensor(name, computeType(dtype())); }
  /// The dtype that torch promotes two tensors or numbers to.
  DType promotedType(Name first, Name second);

  bool isTensor(Name name);
  /// The argument if it is an integer or a size.
  std::optional<Expr> asSize(Name name);
  /// The argument if it is a number known at compile time.
  std::optional<double> asNumber(Name name);
  double number(Name name);
  Expr size(Name name);
  int64_t integer(Name name) { return fixed(size(name), name); }
  bool flag(Name name);
  std::string text(Name name);
  /// A single integer reads as a list of one.
  Shape sizeList(Name name);
  std::vector<int64_t> integers(Name name);
  /// One integer per spatial axis, each at least `least`; a single one is repeated.
  std::vector<int64_t> perAxis(Name name, int count, int64_t least);
  std::vector<double> numbers(Name name);
  /// An axis of a tensor of `rank` axes, made non-negative. Rank 0 is treated as rank 1.
  int axis(Name name, int rank);
  int normalizeAxis(int64_t axis, int rank) const;
  /// Distinct axes. For rank 0 the list is empty.
  std::vector<int> axes(Name name, int rank);

  /// Rejects a call that eager PyTorch would reject, which capture never writes.
  void require(bool condition, std::string_view problem) const;
  /// States `a <= b`, which holds in every valid call. It is checked if it cannot be proved.
  void requireLessEqual(const Expr& a, const Expr& b, std::string_view problem);
  /// States that none of the last `axes` axes is empty, as operators on images demand.
  void requireElements(const Tensor& x, int axes);
  /// The message for a failure at run time: the problem, the operator and the user's line.
  std::string failure(std::string_view problem) const;

  /// The one element of `condition` must be true, whether or not anything is computed from it.
  void assertAtRunTime(const Tensor& condition, std::string_view problem) {
    builder_.require(condition.reshape({}).value(), failure(problem));
  }
  /// Gives a declared size the value that the one element of `count` has at run time.
  void measure(const Tensor& count, const Expr& size) {
    builder_.measure(count.reshape({}).cast(DType::I64).value(), size,
                     failure("a size that depends on data is not what the model assumes"));
  }

  /// Refuses the call if an argument was neither read nor at its default.
  void refuseUnreadArguments() const;

 private:
  const Literal& read(Name name);
  std::span<const Literal> items(Name name);
  template <typename T>
  const T& expect(const Literal& literal, Name name, std::string_view kind) const;

  GraphBuilder& builder_;
  const ParsedGraph& graph_;
  const ParsedGraph::Call& text_;
  std::span<const Value> values_;
  SparseTensors* sparse_;
  std::vector<bool> read_;
};

}  // namespace ferrule::ops

// The notation that lowerings are written in: values of the graph with operators that broadcast.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "graph/builder.h"

namespace ferrule::ops {

/// The dtype that arithmetic on `dtype` is done in: F32 for the half types.
DType computeType(DType dtype);

/// A value together with the builder that extends its graph.
class Tensor {
 public:
  Tensor(GraphBuilder& builder, Value value) : builder_(&builder), value_(value) {}

  GraphBuilder& builder() const { return *builder_; }
  Value value() const { return value_; }
  DType dtype() const { return value_->dtype(); }
  const Shape& sizes() const { return value_->sizes(); }
  /// A negative axis counts from the end.
  const Expr& size(int axis) const { return value_->size(axis); }
  int rank() const { return value_->rank(); }
  bool isEmpty() const;

  /// Another value of the same graph.
  Tensor with(Value value) const { return {*builder_, value}; }
  /// A constant of this tensor's dtype.
  Tensor full(Scalar value, const Shape& sizes) const;
  /// An I64 function of the position, written in `axisVariables(sizes)`.
  Tensor index(const Expr& value, const Shape& sizes) const;
  /// The I64 tensor of these sizes that holds each element's position along `axis`.
  Tensor positions(int axis) const;

  Tensor cast(DType dtype) const;
  /// Cast to the dtype that arithmetic on it is done in.
  Tensor widen() const { return cast(computeType(dtype())); }
  /// Fails the call with `message` if an element is used where `condition` is false.
  Tensor check(const Tensor& condition, std::string message) const;

  Tensor view(const Shape& sizes, std::vector<Expr> index) const;
  Tensor reshape(const Shape& sizes) const;
  Tensor flatten() const { return reshape({product(sizes())}); }
  Tensor broadcast(const Shape& sizes) const;
  Tensor permute(const std::vector<int>& order) const;
  /// Moves one axis; the others keep their order.
  Tensor moveAxis(int from, int to) const;
  Tensor unsqueeze(int axis) const;
  /// Rank 0 becomes one element of rank 1, as in operators that take a `dim`.
  Tensor atLeast1d() const { return rank() == 0 ? unsqueeze(0) : *this; }
  /// Drops leading axes of size 1, as an assignment does, until at most `rank` are left.
  Tensor trim(int rank) const;
  Tensor slice(int axis, const Expr& start, const Expr& length) const;
  Tensor flip(const std::vector<int>& axes) const;
  /// A vector, spread along `axis` of a tensor of `rank` axes, ready to broadcast.
  Tensor along(int axis, int rank) const;
  /// This tensor with `this[index...] = updates`, as `GraphBuilder::insert`.
  Tensor insert(const Tensor& updates, const std::vector<Expr>& index) const;

  /// Folds the axes away with Add, Mul, Min or Max.
  Tensor reduce(ScalarOp op, const std::vector<int>& axes) const;
  /// As `reduce`, but the axes stay with size 1.
  Tensor reduceKeeping(ScalarOp op, const std::vector<int>& axes) const;
  /// The inclusive running Add, Mul, Min or Max.
  Tensor scan(ScalarOp op, int axis) const;
  /// The number of elements that a reduction over the axes folds, in this tensor's dtype.
  Tensor count(const std::vector<int>& axes) const;
  /// The axes stay with size 1.
  Tensor mean(const std::vector<int>& axes) const;

 private:
  GraphBuilder* builder_;
  Value value_;
};

/// A tensor, or a number that takes the dtype of the tensors beside it.
struct Operand {
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(const Tensor& value) : tensor(value) {}
  Operand(double value) : number(value) {}
  Operand(int value) : number(int64_t{value}) {}
  // NOLINTEND(google-explicit-constructor)

  std::optional<Tensor> tensor;
  Scalar number;
};

Shape broadcastSizes(const Shape& a, const Shape& b);
/// What Add and Mul mean on `dtype`: on Bool they are *or* and *and*, spelled Max and Min.
ScalarOp onDType(ScalarOp op, DType dtype);

/// Broadcasts the operands, which must agree in dtype, and applies `op` to each element.
Tensor map(ScalarOp op, std::initializer_list<Operand> operands);

Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
Tensor operator/(const Operand& a, const Operand& b);
Tensor operator&(const Operand& a, const Operand& b);
Tensor operator|(const Operand& a, const Operand& b);
Tensor operator-(const Tensor& x);
Tensor operator~(const Tensor& x);

Tensor equal(const Operand& a, const Operand& b);
Tensor notEqual(const Operand& a, const Operand& b);
Tensor less(const Operand& a, const Operand& b);
Tensor lessEqual(const Operand& a, const Operand& b);
Tensor isNan(const Tensor& x);
Tensor isInfinite(const Tensor& x);
Tensor signBit(const Tensor& x);
Tensor select(const Tensor& condition, const Operand& ifTrue, const Operand& ifFalse);
Tensor minimum(const Operand& a, const Operand& b);
Tensor maximum(const Operand& a, const Operand& b);
/// `a * b + c`, with one rounding if they are floats.
Tensor multiplyAdd(const Operand& a, const Operand& b, const Operand& c);
Tensor abs(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor floor(const Tensor& x);

}  // namespace ferrule::ops

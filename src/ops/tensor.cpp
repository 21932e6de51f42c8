#include "ops/tensor.h"

#include <algorithm>
#include <limits>

#include "support/error.h"

namespace ferrule::ops {

DType computeType(DType dtype) { return isHalf(dtype) ? DType::F32 : dtype; }

bool Tensor::isEmpty() const { return std::ranges::count(sizes(), 0) > 0; }

Tensor Tensor::full(Scalar value, const Shape& sizes) const {
  return with(builder_->constant(value, dtype(), sizes));
}

Tensor Tensor::index(const Expr& value, const Shape& sizes) const {
  return with(builder_->index(value, sizes));
}

Tensor Tensor::positions(int axis) const { return index(axisVariables(sizes()).at(axis), sizes()); }

Tensor Tensor::cast(DType to) const { return with(builder_->cast(value_, to)); }

Tensor Tensor::check(const Tensor& condition, std::string message) const {
  return with(builder_->check(value_, condition.broadcast(sizes()).value(), std::move(message)));
}

Tensor Tensor::view(const Shape& sizes, std::vector<Expr> index) const {
  return with(builder_->view(value_, sizes, std::move(index)));
}

Tensor Tensor::reshape(const Shape& to) const {
  FERRULE_CHECK(mayEqual(product(sizes()), product(to)), "cannot reshape ", value_->type, " to [",
                join(to), "]");
  return with(builder_->reshape(value_, to));
}

Tensor Tensor::broadcast(const Shape& to) const {
  const auto fits = [](const Expr& from, const Expr& size) {
    return from == 1 || mayEqual(from, size);
  };
  FERRULE_CHECK(to.size() >= sizes().size() &&
                    std::equal(sizes().rbegin(), sizes().rend(), to.rbegin(), fits),
                "cannot broadcast ", value_->type, " to [", join(to), "]");
  return with(builder_->broadcast(value_, to));
}

Tensor Tensor::permute(const std::vector<int>& order) const {
  return with(builder_->permute(value_, order));
}

Tensor Tensor::moveAxis(int from, int to) const {
  std::vector<int> order = axisRange(0, rank());
  FERRULE_CHECK(std::min(from, to) >= 0 && std::max(from, to) < rank(), "too few axes");
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return permute(order);
}

Tensor Tensor::unsqueeze(int axis) const {
  FERRULE_CHECK(axis >= 0 && axis <= rank(), "too few axes");
  Shape result = sizes();
  result.insert(result.begin() + axis, 1);
  std::vector<Expr> index = axisVariables(result);
  index.erase(index.begin() + axis);
  return view(result, index);
}

Tensor Tensor::trim(int most) const {
  return reshape(Shape(sizes().end() - std::min(most, rank()), sizes().end()));
}

Tensor Tensor::slice(int axis, const Expr& start, const Expr& length) const {
  return with(builder_->slice(value_, axis, start, length));
}

Tensor Tensor::flip(const std::vector<int>& axes) const {
  std::vector<Expr> index = axisVariables(sizes());
  for (const int axis : axes) index.at(axis) = size(axis) - 1 - index.at(axis);
  return view(sizes(), index);
}

Tensor Tensor::along(int axis, int rank) const {
  Shape result(rank, 1);
  result.at(axis) = product(sizes());
  return reshape(result);
}

Tensor Tensor::insert(const Tensor& updates, const std::vector<Expr>& index) const {
  return with(builder_->insert(value_, updates.value(), index));
}

Tensor Tensor::reduce(ScalarOp op, const std::vector<int>& axes) const {
  return with(builder_->reduce(onDType(op, dtype()), value_, axes));
}

Tensor Tensor::reduceKeeping(ScalarOp op, const std::vector<int>& axes) const {
  Tensor result = reduce(op, axes);
  for (int axis = 0; axis < rank(); ++axis) {
    if (std::ranges::count(axes, axis) > 0) result = result.unsqueeze(axis);
  }
  return result;
}

Tensor Tensor::scan(ScalarOp op, int axis) const {
  return rank() == 0 ? *this : with(builder_->scan(onDType(op, dtype()), value_, axis));
}

Tensor Tensor::count(const std::vector<int>& axes) const {
  Expr total = 1;
  for (const int axis : axes) total = total * size(axis);
  return index(total, {}).cast(dtype());
}

Tensor Tensor::mean(const std::vector<int>& axes) const {
  return reduceKeeping(ScalarOp::Add, axes) / count(axes);
}

Shape broadcastSizes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcastSizes(b, a);
  Shape result = a;
  for (size_t axis = 0; axis < b.size(); ++axis) {
    Expr& size = result[a.size() - b.size() + axis];
    // Sizes that are spelled differently are equal, unless one of them is 1.
    if (size == b[axis] || b[axis] == 1 || provablyLessEqual(2, size)) continue;
    const bool yields = size == 1 || provablyLessEqual(2, b[axis]);
    size = yields ? b[axis] : max(size, b[axis]) * min(min(size, b[axis]), 1);
  }
  return result;
}

ScalarOp onDType(ScalarOp op, DType dtype) {
  if (dtype != DType::Bool) return op;
  if (op == ScalarOp::Add) return ScalarOp::Max;
  return op == ScalarOp::Mul ? ScalarOp::Min : op;
}

Tensor map(ScalarOp op, std::initializer_list<Operand> operands) {
  Shape sizes;
  const Tensor* last = nullptr;  // the last, so that it is not the condition of a Select
  for (const Operand& operand : operands) {
    if (!operand.tensor) continue;
    last = &*operand.tensor;
    sizes = broadcastSizes(sizes, last->sizes());
  }
  FERRULE_CHECK(last != nullptr, op, " needs a tensor among its operands");
  std::vector<Value> values;
  for (const Operand& operand : operands) {
    const Tensor full =
        operand.tensor ? operand.tensor->broadcast(sizes) : last->full(operand.number, sizes);
    values.push_back(full.value());
  }
  return last->with(last->builder().map(onDType(op, last->dtype()), std::move(values)));
}

Tensor operator+(const Operand& a, const Operand& b) { return map(ScalarOp::Add, {a, b}); }
Tensor operator-(const Operand& a, const Operand& b) { return map(ScalarOp::Sub, {a, b}); }
Tensor operator*(const Operand& a, const Operand& b) { return map(ScalarOp::Mul, {a, b}); }
Tensor operator/(const Operand& a, const Operand& b) { return map(ScalarOp::Div, {a, b}); }
Tensor operator&(const Operand& a, const Operand& b) { return map(ScalarOp::And, {a, b}); }
Tensor operator|(const Operand& a, const Operand& b) { return map(ScalarOp::Or, {a, b}); }
Tensor operator-(const Tensor& x) { return map(ScalarOp::Neg, {x}); }
Tensor operator~(const Tensor& x) { return map(ScalarOp::Not, {x}); }

Tensor equal(const Operand& a, const Operand& b) { return map(ScalarOp::Equal, {a, b}); }
Tensor notEqual(const Operand& a, const Operand& b) { return map(ScalarOp::NotEqual, {a, b}); }
Tensor less(const Operand& a, const Operand& b) { return map(ScalarOp::Less, {a, b}); }
Tensor lessEqual(const Operand& a, const Operand& b) { return map(ScalarOp::LessEqual, {a, b}); }

Tensor isNan(const Tensor& x) {
  if (isFloat(x.dtype())) return notEqual(x, x);
  return x.with(x.builder().constant(0.0, DType::Bool, x.sizes()));
}

Tensor isInfinite(const Tensor& x) {
  if (isFloat(x.dtype())) return equal(abs(x), std::numeric_limits<double>::infinity());
  return x.with(x.builder().constant(0.0, DType::Bool, x.sizes()));
}

Tensor signBit(const Tensor& x) {
  return less(isFloat(x.dtype()) ? map(ScalarOp::CopySign, {1, x}) : x, 0);
}

Tensor select(const Tensor& condition, const Operand& ifTrue, const Operand& ifFalse) {
  return map(ScalarOp::Select, {condition, ifTrue, ifFalse});
}

Tensor minimum(const Operand& a, const Operand& b) { return map(ScalarOp::Min, {a, b}); }
Tensor maximum(const Operand& a, const Operand& b) { return map(ScalarOp::Max, {a, b}); }

Tensor multiplyAdd(const Operand& a, const Operand& b, const Operand& c) {
  const auto holdsFloats = [](const Operand& x) { return x.tensor && isFloat(x.tensor->dtype()); };
  return holdsFloats(a) || holdsFloats(b) ? map(ScalarOp::Fma, {a, b, c}) : a * b + c;
}

Tensor abs(const Tensor& x) { return x.dtype() == DType::Bool ? x : map(ScalarOp::Abs, {x}); }
Tensor exp(const Tensor& x) { return map(ScalarOp::Exp, {x}); }
Tensor log(const Tensor& x) { return map(ScalarOp::Log, {x}); }
Tensor sqrt(const Tensor& x) { return map(ScalarOp::Sqrt, {x}); }
Tensor floor(const Tensor& x) { return map(ScalarOp::Floor, {x}); }

}  // namespace ferrule::ops

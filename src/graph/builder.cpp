#include "graph/builder.h"

#include <algorithm>

#include "graph/analysis.h"
#include "support/error.h"

namespace ferrule {
namespace {

int wrapAxis(int axis, int rank) {
  FERRULE_CHECK(axis >= -rank && axis < rank, "axis ", axis, " of a tensor of rank ", rank);
  return axis < 0 ? axis + rank : axis;
}

bool isEmpty(const Shape& sizes) { return std::ranges::find(sizes, 0) != sizes.end(); }

bool isConstant(Value value, int64_t number) {
  const auto* constant = value->as<prim::Constant>();
  return constant != nullptr && constant->value == convert(number, value->dtype());
}

/// Elements wrap where expressions may not overflow, so only small numbers are folded.
std::optional<Expr> asSmallIndex(Value value) {
  constexpr int64_t kLimit = int64_t{1} << 24;
  const auto small = [](int64_t number) { return number > -kLimit && number < kLimit; };
  const std::optional<Expr> expr = asIndex(value);
  const bool foldable = expr && small(expr->offset()) &&
                        std::ranges::all_of(expr->terms(), small, &Monomial::coefficient);
  return foldable ? expr : std::nullopt;
}

}  // namespace

Value GraphBuilder::add(Primitive primitive, std::vector<Value> operands, TensorType type) {
  const int id = static_cast<int>(graph_.nodes.size());
  auto node = std::make_unique<Node>(
      Node{id, std::move(primitive), std::move(operands), std::move(type), source_});
  verify(*node);
  if (isEffect(node.get()) || node->is<prim::Cell>()) return addEffect(std::move(node));
  // Tensors without entries still have rows to walk and positions to check.
  const Value simpler =
      isSparse(node.get()) ? nullptr : simplify(node->primitive, node->operands, node->type);
  if (simpler != nullptr) return simpler;
  std::ostringstream key;
  key << node->type << node->primitive;
  for (const Value operand : node->operands) key << '%' << operand->id;
  const auto [entry, fresh] = known_.try_emplace(key.str(), node.get());
  if (fresh) graph_.nodes.push_back(std::move(node));
  return entry->second;
}

Value GraphBuilder::simplify(const Primitive& primitive, const std::vector<Value>& operands,
                             const TensorType& type) {
  if (operands.empty()) return nullptr;
  if (isEmpty(type.sizes)) return undefined(type.dtype, type.sizes);
  if (const auto* view = std::get_if<prim::View>(&primitive)) {
    return simplifyView(operands[0], type.sizes, view->index);
  }
  if (const auto* map = std::get_if<prim::Map>(&primitive)) {
    return simplifyMap(map->op, operands, type);
  }
  if (const auto* reduce = std::get_if<prim::Reduce>(&primitive)) {
    const Shape& sizes = operands[0]->sizes();
    if (isEmpty(sizes)) return constant(identity(reduce->op, type.dtype), type.dtype, type.sizes);
    const bool single = product({sizes.end() - reduce->axes, sizes.end()}) == 1;
    return single ? reshape(operands[0], type.sizes) : nullptr;
  }
  if (std::holds_alternative<prim::Scatter>(primitive)) {
    return isEmpty(operands[1]->sizes()) ? operands[0] : nullptr;
  }
  if (std::holds_alternative<prim::Check>(primitive)) {
    return isConstant(operands[1], 1) ? operands[0] : nullptr;
  }
  // What remains reads an empty operand only to sum over it, or to gather from it after a failure.
  const auto empty = [](Value operand) { return isEmpty(operand->sizes()); };
  return std::ranges::any_of(operands, empty) ? constant(0, type.dtype, type.sizes) : nullptr;
}

Value GraphBuilder::simplifyView(Value source, const Shape& sizes, const std::vector<Expr>& index) {
  if (const auto* inner = source->as<prim::View>()) {
    return view(source->operands[0], sizes, atIndex(inner->index, index));
  }
  if (const auto* inner = source->as<prim::Index>()) {
    return this->index(atIndex({inner->value}, index).front(), sizes);
  }
  if (source->is<prim::Constant, prim::Undefined>()) {
    return add(source->primitive, {}, {source->dtype(), sizes});
  }
  return sizes == source->sizes() && index == axisVariables(sizes) ? source : nullptr;
}

Value GraphBuilder::simplifyMap(ScalarOp op, const std::vector<Value>& operands,
                                const TensorType& type) {
  const Value first = operands.front();
  const Value last = operands.back();
  if (op == ScalarOp::Cast) {
    if (first->dtype() == type.dtype) return first;
    // A half constant is rounded where it is used, so a cast from one has to stay.
    const auto* literal = isHalf(first->dtype()) ? nullptr : first->as<prim::Constant>();
    return literal != nullptr ? constant(literal->value, type.dtype, type.sizes) : nullptr;
  }
  if (op == ScalarOp::Select && first->is<prim::Constant>()) {
    return isConstant(first, 1) ? operands[1] : last;
  }
  if ((op == ScalarOp::Mul || op == ScalarOp::Div) && isConstant(last, 1)) return first;
  if (op == ScalarOp::Mul && isConstant(first, 1)) return last;
  if (op == ScalarOp::And && type.dtype == DType::Bool) {
    if (isConstant(first, 1)) return last;
    if (isConstant(last, 1)) return first;
  }
  return first->dtype() == DType::I64 ? simplifyIndexArithmetic(op, first, last) : nullptr;
}

Value GraphBuilder::simplifyIndexArithmetic(ScalarOp op, Value left, Value right) {
  const std::optional<Expr> a = asSmallIndex(left);
  const std::optional<Expr> b = asSmallIndex(right);
  if (!a || !b || left->sizes() != right->sizes()) return nullptr;
  const Shape& sizes = left->sizes();
  if (op == ScalarOp::Add) return index(*a + *b, sizes);
  if (op == ScalarOp::Sub) return index(*a - *b, sizes);
  if (op == ScalarOp::Mul && (a->constant() || b->constant())) return index(*a * *b, sizes);
  if (op == ScalarOp::Less || op == ScalarOp::LessEqual) {
    const Expr least = *a + (op == ScalarOp::Less ? 1 : 0);
    if (provablyLessEqual(least, *b)) return constant(1, DType::Bool, sizes);
    if (provablyLessEqual(*b + 1, least)) return constant(0, DType::Bool, sizes);
  }
  return nullptr;
}

Value GraphBuilder::input(int position) {
  return add(prim::Input{position}, {}, graph_.inputs.at(position).type);
}

Value GraphBuilder::constant(Scalar value, DType dtype, const Shape& sizes) {
  return add(prim::Constant{convert(value, dtype)}, {}, {dtype, sizes});
}

Value GraphBuilder::undefined(DType dtype, const Shape& sizes) {
  return add(prim::Undefined{}, {}, {dtype, sizes});
}

Value GraphBuilder::index(const Expr& value, const Shape& sizes) {
  if (const auto literal = value.constant()) return constant(*literal, DType::I64, sizes);
  return add(prim::Index{value}, {}, {DType::I64, sizes});
}

Value GraphBuilder::map(ScalarOp op, std::vector<Value> operands) {
  FERRULE_CHECK(op != ScalarOp::Cast && !operands.empty(), "a bad use of map: ", op);
  const DType dtype = isComparison(op) ? DType::Bool : operands.back()->dtype();
  TensorType type{dtype, operands.front()->sizes()};
  return add(prim::Map{op}, std::move(operands), std::move(type));
}

Value GraphBuilder::cast(Value value, DType dtype) {
  return add(prim::Map{ScalarOp::Cast}, {value}, {dtype, value->sizes()});
}

Value GraphBuilder::check(Value value, Value condition, std::string message) {
  return add(prim::Check{std::move(message)}, {value, condition}, value->type);
}

Value GraphBuilder::view(Value source, const Shape& sizes, std::vector<Expr> index) {
  if (const std::vector<int> axes = vanishingAxes(source, sizes); !axes.empty()) {
    source = neverEmpty(source, axes);
    for (const int axis : axes) index.at(axis) = clamp(index[axis], 0, source->size(axis) - 1);
  }
  return add(prim::View{std::move(index)}, {source}, {source->dtype(), sizes});
}

Value GraphBuilder::reshape(Value source, const Shape& sizes) {
  if (sizes == source->sizes()) return source;
  if (isEmpty(sizes)) return undefined(source->dtype(), sizes);
  assumeEqual(product(sizes), product(source->sizes()));
  const Expr flat = dot(axisVariables(sizes), denseStrides(sizes));
  return view(source, sizes, unflatten(flat, source->sizes()));
}

Value GraphBuilder::permute(Value source, const std::vector<int>& order) {
  FERRULE_CHECK(std::ranges::is_permutation(order, axisRange(0, source->rank())), "a bad order");
  Shape sizes;
  std::vector<Expr> index(order.size());
  for (const int axis : order) {
    index[axis] = Expr::variable(static_cast<int>(sizes.size()), source->size(axis));
    sizes.push_back(source->size(axis));
  }
  return view(source, sizes, std::move(index));
}

Value GraphBuilder::broadcast(Value source, const Shape& sizes) {
  if (sizes == source->sizes()) return source;
  FERRULE_CHECK(sizes.size() >= source->sizes().size(), "a broadcast to a lower rank");
  std::vector<Expr> index = axisVariables(sizes);
  index.erase(index.begin(), index.end() - source->rank());
  for (int axis = 0; axis < source->rank(); ++axis) {
    const Expr& size = source->size(axis);
    // A size that is spelled differently is either equal or 1.
    const Expr& wanted = sizes[sizes.size() - index.size() + axis];
    assumeEqual(size, wanted, 1);
    if (size == wanted || provablyLessEqual(2, size)) continue;
    index[axis] = size == 1 ? 0 : min(index[axis], size - 1);
  }
  return view(source, sizes, std::move(index));
}

Value GraphBuilder::slice(Value source, int axis, const Expr& start, const Expr& length,
                          const Expr& step) {
  axis = wrapAxis(axis, source->rank());
  Shape sizes = source->sizes();
  sizes[axis] = length;
  std::vector<Expr> index = axisVariables(sizes);
  index[axis] = start + index[axis] * step;
  return view(source, sizes, std::move(index));
}

Value GraphBuilder::gather(Value source, const std::vector<Value>& indices) {
  FERRULE_CHECK(!indices.empty(), "a gather from a scalar has no sizes; broadcast it");
  std::vector<Value> operands = {
      neverEmpty(source, vanishingAxes(source, indices.front()->sizes()))};
  operands.insert(operands.end(), indices.begin(), indices.end());
  return add(prim::Gather{}, std::move(operands), {source->dtype(), indices.front()->sizes()});
}

Value GraphBuilder::scatter(Value base, Value updates, const std::vector<Value>& indices,
                            prim::Scatter how) {
  std::vector<Value> operands = {base, updates};
  operands.insert(operands.end(), indices.begin(), indices.end());
  return add(how, std::move(operands), base->type);
}

Value GraphBuilder::insert(Value base, Value updates, const std::vector<Expr>& index) {
  if (updates->sizes() == base->sizes() && index == axisVariables(base->sizes())) return updates;
  std::vector<Value> indices;
  indices.reserve(index.size());
  for (const Expr& position : index) indices.push_back(this->index(position, updates->sizes()));
  return scatter(base, updates, indices, {std::nullopt, true});
}

Value GraphBuilder::concatenate(const std::vector<Value>& parts, int axis) {
  FERRULE_CHECK(!parts.empty(), "nothing to concatenate");
  axis = wrapAxis(axis, parts.front()->rank());
  Shape sizes = parts.front()->sizes();
  sizes[axis] = 0;
  for (const Value part : parts) sizes[axis] = sizes[axis] + part->size(axis);
  Value result = undefined(parts.front()->dtype(), sizes);
  Expr start;
  for (const Value part : parts) {
    std::vector<Expr> index = axisVariables(part->sizes());
    index[axis] = index[axis] + start;
    for (int other = 0; other < part->rank(); ++other) {
      if (other != axis) assumeEqual(part->size(other), sizes.at(other));
    }
    result = insert(result, part, index);
    start = start + part->size(axis);
  }
  return result;
}

Value GraphBuilder::reduce(ScalarOp op, Value source, const std::vector<int>& axes) {
  std::vector<bool> folded(source->rank(), false);
  for (const int axis : axes) folded[wrapAxis(axis, source->rank())] = true;
  std::vector<int> order = axisRange(0, source->rank());
  const auto count = static_cast<int>(
      std::ranges::stable_partition(order, [&](int axis) { return !folded[axis]; }).size());
  if (count == 0) return source;
  const Value moved = permute(source, order);
  const Shape sizes(moved->sizes().begin(), moved->sizes().end() - count);
  return add(prim::Reduce{op, count}, {moved}, {source->dtype(), sizes});
}

Value GraphBuilder::scan(ScalarOp op, Value source, int axis) {
  std::vector<int> order = axisRange(0, source->rank());
  std::swap(order[wrapAxis(axis, source->rank())], order.back());
  const Value moved = permute(source, order);
  return permute(add(prim::Scan{op}, {moved}, moved->type), order);
}

Value GraphBuilder::copy(Value source) { return add(prim::Copy{}, {source}, source->type); }

Value GraphBuilder::matmul(Value a, Value b) {
  FERRULE_CHECK(a->rank() >= 2 && a->rank() == b->rank(), "matmul of ", a->type, " and ", b->type);
  Shape sizes = a->sizes();
  sizes.back() = b->size(-1);
  assumeEqual(a->size(-1), b->size(-2));
  if (mayVanish(a->size(-1)) || mayVanish(b->size(-2))) {
    a = neverEmpty(a, {a->rank() - 1});
    b = neverEmpty(b, {b->rank() - 2});
  }
  return add(prim::Matmul{}, {a, b}, {a->dtype(), sizes});
}

}  // namespace ferrule

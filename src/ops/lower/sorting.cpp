// Operators that put an axis in order, or search one that is.
#include "ops/lower/sorting.h"

#include <bit>

#include "ops/lower/positions.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// The values and positions of as many leading elements as the result has.
Results leading(Call& call, bool descending) {
  const Tensor x = call.tensor("self").atLeast1d();
  const int axis = call.axis("dim", x.rank());
  const Expr count = call.rank() == 0 ? 1 : call.sizes().at(axis);
  call.requireLessEqual(count, x.size(axis), "k out of range");
  const Tensor positions = sortedOrder(x, axis, descending).slice(axis, 0, count);
  return {takeAlong(x, axis, positions).reshape(call.sizes()), positions.reshape(call.sizes())};
}

/// Non-zero element number i is where the running count of them first passes i.
Tensor firstNonzeros(Call& call) {
  call.ignore({"size"});
  const Tensor x = call.tensor("self", DType::Bool);
  const Tensor fill = call.tensor("fill_value", DType::I64).broadcast(call.sizes());
  if (x.isEmpty()) return fill;
  const Tensor counts = x.flatten().cast(DType::I64).scan(ScalarOp::Add, 0);
  const Tensor flat = searchSorted(call, counts, fill.slice(1, 0, 1).positions(0), /*right=*/true);
  const Shape strides = denseStrides(x.sizes());
  std::vector<Value> columns;
  columns.reserve(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Tensor steps = flat / x.index(strides[axis], {});
    columns.push_back(map(ScalarOp::Rem, {steps, x.index(x.size(axis), {})}).value());
  }
  return select(less(flat, counts.count({0})), x.with(call.builder().concatenate(columns, 1)),
                fill);
}

}  // namespace

Tensor sortedOrder(const Tensor& x, int axis, bool descending) {
  const int last = x.rank() - 1;
  const Tensor keys = x.widen().moveAxis(axis, last);
  const Value order =
      x.builder().add(prim::Sort{descending}, {keys.value()}, {DType::I64, keys.sizes()});
  return keys.with(order).moveAxis(last, axis);
}

Tensor takeAlong(const Tensor& x, int axis, const Tensor& index) {
  return read(x, locateElements(x, axis, index));
}

Tensor searchSorted(Call& call, const Tensor& sequence, const Tensor& values, bool right) {
  constexpr int64_t kLongestVarying = (int64_t{1} << 32) - 1;
  const Expr& length = sequence.size(-1);
  const int64_t longest = length.constant().value_or(kLongestVarying);
  call.requireLessEqual(length, longest, "sorted sequence of varying length past 2^32");
  Tensor low = values.index(0, values.sizes());
  Tensor high = values.index(length, values.sizes());
  for (auto steps = std::bit_width(static_cast<uint64_t>(longest)); steps > 0; --steps) {
    const Tensor middle = map(ScalarOp::ShiftRight, {low + high, 1});
    const Tensor pivot = sequence.rank() == 1 ? take(sequence, 0, middle)
                                              : takeAlong(sequence, sequence.rank() - 1, middle);
    const Tensor before =
        (right ? less(values, pivot) : lessEqual(values, pivot)) | equal(low, high);
    low = select(before, low, middle + 1);
    high = select(before, middle, high);
  }
  return low;
}

void addSorts(OperatorTable& table) {
  table.add("sort sort.stable", [](Call& call) {
    call.ignore({"stable"});  // it always is
    return leading(call, call.flag("descending"));
  });
  table.add("nonzero_static", firstNonzeros);
  table.add("topk", [](Call& call) {
    call.ignore({"k", "sorted"});
    return leading(call, call.flag("largest"));
  });
}

}  // namespace ferrule::ops

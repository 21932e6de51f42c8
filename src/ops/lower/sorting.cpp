// Operators that put an axis in order.
#include "ops/lower/positions.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// The values and positions of as many leading elements as the result has.
Results leading(Call& call, bool descending) {
  const Tensor x = call.tensor("self").atLeast1d();
  const int axis = call.axis("dim", x.rank());
  const int last = x.rank() - 1;
  const Expr count = call.rank() == 0 ? 1 : call.sizes().at(axis);
  call.requireLessEqual(count, x.size(axis), "k out of range");
  const Tensor keys = x.widen().moveAxis(axis, last);
  const Value order =
      call.builder().add(prim::Sort{descending}, {keys.value()}, {DType::I64, keys.sizes()});
  const Tensor positions = keys.with(order).moveAxis(last, axis).slice(axis, 0, count);
  return {read(x, locateElements(x, axis, positions)).reshape(call.sizes()),
          positions.reshape(call.sizes())};
}

}  // namespace

void addSorts(OperatorTable& table) {
  table.add("sort sort.stable", [](Call& call) {
    call.ignore({"stable"});  // it always is
    return leading(call, call.flag("descending"));
  });
  table.add("topk", [](Call& call) {
    call.ignore({"k", "sorted"});
    return leading(call, call.flag("largest"));
  });
}

}  // namespace ferrule::ops

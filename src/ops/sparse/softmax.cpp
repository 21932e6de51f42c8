#include "ops/sparse/softmax.h"

#include "ops/lower/positions.h"
#include "ops/lower/sorting.h"
#include "ops/sparse/rearrange.h"

namespace ferrule::ops {
namespace {

/// Gives each row of a matrix the fold of all the rows in its group.
using Fold = std::function<Tensor(ScalarOp, const Tensor&)>;

Fold overRows(const Sparse& x) {
  return [&x](ScalarOp op, const Tensor& values) {
    GraphBuilder& builder = values.builder();
    const Value positions = x.positions.value();
    const Value owners =
        builder.add(prim::Owners{x.name()}, {positions}, {DType::I64, {x.count()}});
    const Value totals = builder.add(prim::SparseMatmul{op, x.name()},
                                     {positions, values.unsqueeze(2).unsqueeze(3).value()},
                                     {values.dtype(), {x.rows(), values.size(1), 1, 1}});
    return take(values.with(totals).reshape({x.rows(), values.size(1)}), 0, values.with(owners));
  };
}

/// The groups are numbered densely, since the other axes may have far more points than entries.
Fold overGroups(const Sparse& list, int axis) {
  std::vector<Tensor> others;
  Shape extents;
  for (const int other : list.format.order) {
    if (other == axis) continue;
    others.push_back(list.coordinate(other));
    extents.push_back(list.grid[other]);
  }
  const auto numbered = [](const Tensor& keys) {
    return startsOfRuns(keys).cast(DType::I64).scan(ScalarOp::Add, 0) - 1;
  };
  const Tensor keys = linearIndex(list.values, others, extents);
  Tensor groups = numbered(keys);
  if (!list.sorted || list.format.order.back() != axis) {
    const Tensor order = sortedOrder(keys, 0, /*descending=*/false);
    groups = write(keys, locateSlices(keys, 0, order), numbered(take(keys, 0, order)), {});
  }
  return [groups](ScalarOp op, const Tensor& values) {
    const Tensor start = values.full(identity(op, values.dtype()), values.sizes());
    return take(write(start, locateSlices(start, 0, groups), values, op), 0, groups);
  };
}

}  // namespace

Tensor softmax(const Sparse& x, int axis, bool logarithm) {
  const bool byRows =
      x.format.denseLevels > 0 && x.format.block.empty() && x.format.order.back() == axis;
  const Sparse entries = byRows ? x : unblocked(x);
  const Fold fold = byRows ? overRows(x) : overGroups(entries, axis);
  const Shape& sizes = entries.values.sizes();
  const Tensor values =
      entries.values.widen().reshape({sizes.front(), product({sizes.begin() + 1, sizes.end()})});
  const Tensor shifted = values - fold(ScalarOp::Max, values);
  const Tensor total = fold(ScalarOp::Add, exp(shifted));
  return (logarithm ? shifted - log(total) : exp(shifted) / total).reshape(x.values.sizes());
}

}  // namespace ferrule::ops

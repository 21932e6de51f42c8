// Reductions and running totals.
#include <algorithm>
#include <cmath>

#include "ops/lower/positions.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

Call::Name operandName(Call& call) { return call.declares("inp") ? "inp" : "self"; }

/// The operand in the dtype of the result, which is the one that `dtype` asked for.
Tensor accumulated(Call& call) {
  call.ignore({"dtype", "output_dtype"});
  return call.operand(operandName(call));
}

/// In ATen an absent or empty `dim` means every axis; the prims' `dims` is taken literally.
std::vector<int> reducedAxes(Call& call, const Tensor& x) {
  call.ignore({"keepdim"});  // results are reshaped to their declared sizes
  if (call.has("dims")) return call.axes("dims", x.rank());
  std::vector<int> axes = call.has("dim") ? call.axes("dim", x.rank()) : std::vector<int>();
  std::ranges::sort(axes);
  return axes.empty() ? axisRange(0, x.rank()) : axes;
}

Tensor fold(Call& call, ScalarOp op, const Tensor& x) {
  return x.reduce(op, reducedAxes(call, x)).reshape(call.sizes());
}

/// Unlike a sum, the extreme of nothing is an error.
Tensor reduce(Call& call, ScalarOp op, const Tensor& x) {
  if (op == ScalarOp::Min || op == ScalarOp::Max) {
    for (const int axis : reducedAxes(call, x)) {
      call.requireLessEqual(1, x.size(axis), "empty axis");
    }
  }
  return fold(call, op, x);
}

Lowering reduction(ScalarOp op) {
  return [op](Call& call) { return reduce(call, op, accumulated(call)); };
}

Tensor nanSum(Call& call) {
  call.ignore({"dtype"});
  const Tensor x = call.tensor("self");
  return fold(call, ScalarOp::Add, select(isNan(x.widen()), 0, x).cast(call.dtype()).widen());
}

Lowering quantifier(ScalarOp op) {
  return [op](Call& call) {
    call.ignore({"keepdim"});
    const Tensor x = call.tensor("self", DType::Bool);
    const bool noAxes = call.has("dim") && call.integers("dim").empty();
    return (noAxes ? x : fold(call, op, x)).cast(call.dtype());
  };
}

Tensor mean(Call& call) {
  call.ignore({"dtype"});
  const Tensor x = call.coefficient("self");
  return x.mean(reducedAxes(call, x)).reshape(call.sizes());
}

/// Two passes, since the mean of the squares cancels badly.
Lowering spread(bool root) {
  return [root](Call& call) -> Results {
    const Tensor x = accumulated(call);
    const std::vector<int> axes = reducedAxes(call, x);
    const Tensor average = x.mean(axes);
    const Tensor centred = x - average;
    const Operand correction = call.has("correction") ? Operand(call.coefficient("correction")) : 1;
    const Tensor variance =
        (centred * centred).reduce(ScalarOp::Add, axes) / maximum(x.count(axes) - correction, 0);
    return {(root ? sqrt(variance) : variance).reshape(call.sizes()),
            average.reshape(call.sizes())};
  };
}

/// The row-major position of the first extreme element; NaN is more extreme than any number.
Tensor extremePosition(Call& call, ScalarOp op) {
  const Tensor x = call.tensor("self").widen();
  const std::vector<int> axes = reducedAxes(call, x);
  const std::vector<Expr> at = axisVariables(x.sizes());
  Expr position = 0;
  for (const int axis : axes) position = position * x.size(axis) + at[axis];
  const Tensor positions = x.index(position, x.sizes());
  const Tensor hit = equal(x, x.reduceKeeping(op, axes)) | isNan(x);
  return reduce(call, ScalarOp::Min, select(hit, positions, positions.count(axes)));
}

Lowering extremeWithPosition(ScalarOp op) {
  return [op](Call& call) -> Results {
    const Tensor values = reduce(call, op, call.operand("self"));
    if (!call.isUsed(1)) return values;
    return {values, extremePosition(call, op)};
  };
}

Lowering cumulative(ScalarOp op) {
  return [op](Call& call) {
    const Tensor x = accumulated(call);
    // Eager keeps the running total of f32 in f64.
    const Tensor wide = call.dtype() == DType::F32 ? x.cast(call.wideFloat()) : x;
    return wide.scan(op, call.axis("dim", x.rank())).cast(x.dtype());
  };
}

/// Among equal elements the position is the last one's.
Lowering cumulativeExtreme(ScalarOp op) {
  return [op](Call& call) -> Results {
    const Tensor x = call.operand("self").atLeast1d();
    const int axis = call.axis("dim", x.rank());
    const Tensor values = x.scan(op, axis);
    const Tensor records = select(equal(x, values) | isNan(x), x.positions(axis), 0);
    return {values.reshape(call.sizes()), records.scan(ScalarOp::Max, axis).reshape(call.sizes())};
  };
}

Tensor norm(const Tensor& x, double order, const std::vector<int>& axes) {
  if (order == 2) return sqrt((x * x).reduce(ScalarOp::Add, axes));
  if (order == 1) return abs(x).reduce(ScalarOp::Add, axes);
  if (order == 0) return notEqual(x, 0).cast(x.dtype()).reduce(ScalarOp::Add, axes);
  if (std::isinf(order)) return abs(x).reduce(order > 0 ? ScalarOp::Max : ScalarOp::Min, axes);
  const Tensor total = map(ScalarOp::Pow, {abs(x), order}).reduce(ScalarOp::Add, axes);
  return map(ScalarOp::Pow, {total, 1 / order});
}

Tensor vectorNorm(Call& call) {
  const Tensor x = accumulated(call);
  return norm(x, call.number("ord"), reducedAxes(call, x)).reshape(call.sizes());
}

/// Shortens the chosen rows that are longer than `max_norm`.
Tensor renormalizeRows(Call& call) {
  const Tensor table = call.tensor("self");
  const Tensor chosen = wrappedIndex(call, call.tensor("indices").flatten(), table.size(0));
  const Positions positions = locateSlices(table, 0, chosen);
  const Tensor rows = read(table, positions).widen();
  const Tensor length = norm(rows, call.number("norm_type"), {1}).cast(table.dtype());
  const Tensor wide = length.cast(DType::F64).unsqueeze(1);
  const double limit = call.number("max_norm");
  const Tensor factor = select(less(limit, wide), limit / (wide + 1e-7), 1);
  return write(table, positions, rows * factor.cast(rows.dtype()), std::nullopt);
}

/// From each row of `a` to each row of `b`.
Tensor distances(const Tensor& a, const Tensor& b, double order, bool skipsNan = false) {
  Tensor differences = a.unsqueeze(a.rank() - 1) - b.unsqueeze(b.rank() - 2);
  if (skipsNan) differences = select(isNan(differences), 0, differences);
  // Unlike a norm, a distance of order 0 keeps NaN.
  if (order == 0) differences = select(less(0, abs(differences)), 1, differences);
  const Tensor result = norm(differences, order == 0 ? 1 : order, {differences.rank() - 1});
  return differences.isEmpty() ? a.full(0.0, result.sizes()) : result;
}

Tensor crossDistances(Call& call) {
  call.ignore({"compute_mode"});  // it permits a faster, less exact method
  const double order = call.number("p");
  // Here, though not in pdist, eager's maximum passes over NaN.
  return distances(call.operand("x1"), call.operand("x2"), order, std::isinf(order));
}

/// The distances above the diagonal, row by row. The others go to a spare last place.
Tensor ownDistances(Call& call) {
  const Tensor x = call.operand("self");
  const Tensor all = distances(x, x, call.number("p"));
  const Tensor row = all.positions(0);
  const Tensor column = all.positions(1);
  const Expr& count = call.sizes().at(0);
  const Tensor place = row * x.index(x.size(0), {}) + column - (row + 1) * (row + 2) / 2;
  const Tensor places = select(less(row, column), place, x.index(count, {}));
  const Tensor empty = x.full(0.0, {count + 1});
  return write(empty, locateSlices(empty, 0, places), all, std::nullopt).slice(0, 0, count);
}

}  // namespace

void addReductions(OperatorTable& table) {
  using enum ScalarOp;
  table.add("sum sum.dim_IntList prims.sum", reduction(Add));
  table.add("prod prod.dim_int prims.prod", reduction(Mul));
  table.add("max amax prims.amax", reduction(Max));
  table.add("min amin prims.amin", reduction(Min));
  table.add("nansum", nanSum);
  table.add("any any.dim any.dims", quantifier(Max));
  table.add("all all.dim all.dims", quantifier(Min));
  table.add("mean mean.dim", mean);
  table.add("var.correction var_mean.correction prims.var", spread(/*root=*/false));
  table.add("std.correction std_mean.correction", spread(/*root=*/true));
  table.add("argmax", [](Call& call) { return extremePosition(call, Max); });
  table.add("argmin", [](Call& call) { return extremePosition(call, Min); });
  table.add("max.dim", extremeWithPosition(Max));
  table.add("min.dim", extremeWithPosition(Min));
  table.add("cumsum", cumulative(Add));
  table.add("cumprod", cumulative(Mul));
  table.add("cummax", cumulativeExtreme(Max));
  table.add("cummin", cumulativeExtreme(Min));
  table.add("linalg_vector_norm", vectorNorm);
  table.add("embedding_renorm", renormalizeRows);
  table.add("_cdist_forward", crossDistances);
  table.add("_pdist_forward", ownDistances);
}

}  // namespace ferrule::ops

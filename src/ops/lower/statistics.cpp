// Statistics that depend on the order of the elements along an axis.
#include <limits>

#include "ops/lower/histograms.h"
#include "ops/lower/matrices.h"
#include "ops/lower/positions.h"
#include "ops/lower/sorting.h"

namespace ferrule::ops {
namespace {

using enum ScalarOp;

/// The call's operand in order along its last axis, which was `dim`, or else all of its axes.
struct Ranking {
  Tensor values;
  Tensor positions;
  int axis;
};

Ranking rankOperand(Call& call) {
  call.ignore({"keepdim"});  // results are reshaped to their declared sizes
  const Tensor given = call.tensor("self").widen().atLeast1d();
  const Tensor x = call.has("dim")
                       ? given.moveAxis(call.axis("dim", given.rank()), given.rank() - 1)
                       : given.flatten();
  const int axis = x.rank() - 1;
  const Tensor order = sortedOrder(x, axis, false);
  return {takeAlong(x, axis, order), order, axis};
}

/// The value and the position of the element that has this place in each row.
Results pick(Call& call, const Ranking& ranking, const Tensor& place) {
  Shape sizes = ranking.values.sizes();
  sizes.back() = 1;
  const auto at = [&](const Tensor& x) {
    return takeAlong(x, ranking.axis, place.broadcast(sizes)).reshape(call.sizes());
  };
  return {at(ranking.values), at(ranking.positions)};
}

/// How many elements of each row are not NaN, which is also the place of the first NaN.
Tensor numbersIn(const Ranking& ranking) {
  return (~isNan(ranking.values)).cast(DType::I64).reduceKeeping(Add, {ranking.axis});
}

Tensor lengthOf(const Ranking& ranking) { return ranking.positions.count({ranking.axis}); }

void requireElements(Call& call, const Ranking& ranking) {
  call.assertAtRunTime(less(0, lengthOf(ranking)), "there is no element to choose");
}

Results kthValue(Call& call) {
  const Ranking ranking = rankOperand(call);
  const Expr k = call.size("k");
  call.requireLessEqual(1, k, "k out of range");
  call.requireLessEqual(k, ranking.values.size(-1), "k out of range");
  return pick(call, ranking, ranking.values.index(k - 1, {}));
}

Lowering median(bool skipsNan) {
  return [skipsNan](Call& call) -> Results {
    const Ranking ranking = rankOperand(call);
    const Tensor numbers = numbersIn(ranking);
    const Tensor length = lengthOf(ranking);
    const Tensor middle = (numbers - 1) / 2;
    Results chosen =
        pick(call, ranking, skipsNan ? middle : select(less(numbers, length), numbers, middle));
    if (call.has("dim") || !isFloat(call.dtype())) {
      requireElements(call, ranking);
      return chosen;
    }
    return select(equal(length, 0), std::numeric_limits<double>::quiet_NaN(), chosen.tensors[0]);
  };
}

/// The last element of the first of the longest runs.
Results mode(Call& call) {
  const Ranking ranking = rankOperand(call);
  requireElements(call, ranking);
  const int axis = ranking.axis;
  const Tensor places = ranking.values.positions(axis);
  const Tensor continues = equal(ranking.values, takeAlong(ranking.values, axis, places - 1));
  const Tensor run = places - select(continues, 0, places).scan(Max, axis);
  const Tensor longest = equal(run, run.reduceKeeping(Max, {axis}));
  return pick(call, ranking, select(longest, places, lengthOf(ranking)).reduceKeeping(Min, {axis}));
}

/// Eager's `lerp`, which starts from the nearer end.
Tensor between(const Tensor& low, const Tensor& high, const Tensor& weight) {
  const Tensor nearLow = less(weight, 0.5);
  return multiplyAdd(select(nearLow, weight, weight - 1), high - low, select(nearLow, low, high));
}

Tensor interpolate(Call& call, const Ranking& ranking, const Tensor& place) {
  const auto at = [&](ScalarOp rounding) {
    return takeAlong(ranking.values, ranking.axis, map(rounding, {place}).cast(DType::I64));
  };
  const std::string method = call.text("interpolation");
  if (method == "lower") return at(Floor);
  if (method == "higher") return at(Ceil);
  if (method == "nearest") return at(Round);
  if (method == "midpoint") return between(at(Floor), at(Ceil), place.full(0.5, {}));
  call.require(method == "linear", "unknown interpolation");
  return between(at(Floor), at(Ceil), place - floor(place));
}

Lowering quantile(bool skipsNan) {
  return [skipsNan](Call& call) {
    const Ranking ranking = rankOperand(call);
    requireElements(call, ranking);
    const Tensor given = call.operand("q").flatten();
    const Tensor q = given.check(lessEqual(0, given) & lessEqual(given, 1),
                                 call.failure("a quantile must be between 0 and 1"));
    const Tensor numbers = numbersIn(ranking);
    const Tensor last = (lengthOf(ranking) - 1).cast(q.dtype());
    Tensor place = q * maximum(numbers - 1, 0).cast(q.dtype());
    if (!skipsNan) place = select(less(numbers, lengthOf(ranking)), last, place);
    return interpolate(call, ranking, place).moveAxis(ranking.axis, 0).reshape(call.sizes());
  };
}

Tensor logCumulativeSum(Call& call) {
  if (!isFloat(call.dtype())) refuse(call.dtype(), " input is not supported");
  const Tensor x = call.tensor("self", DType::F64).atLeast1d();
  const int axis = call.axis("dim", x.rank());
  const int last = x.rank() - 1;
  const Tensor columns = x.moveAxis(axis, last).unsqueeze(x.rank());
  const Tensor totals = sweep(prim::Recurrence::LogSum, columns);
  return totals.reshape(x.moveAxis(axis, last).sizes())
      .moveAxis(last, axis)
      .reshape(call.sizes())
      .cast(call.dtype());
}

}  // namespace

void addStatistics(OperatorTable& table) {
  table.add("kthvalue", kthValue);
  table.add("median median.dim", median(/*skipsNan=*/false));
  table.add("nanmedian nanmedian.dim", median(/*skipsNan=*/true));
  table.add("mode", mode);
  table.add("quantile quantile.scalar", quantile(/*skipsNan=*/false));
  table.add("nanquantile nanquantile.scalar", quantile(/*skipsNan=*/true));
  table.add("logcumsumexp", logCumulativeSum);
  addHistograms(table);
}

}  // namespace ferrule::ops

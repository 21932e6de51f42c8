// Results whose sizes depend on data. Each lowering measures the size that its result declares.
#include "ops/lower/selection.h"

#include "ops/lower/control.h"
#include "ops/lower/positions.h"
#include "ops/lower/sorting.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

Tensor countUpTo(const Tensor& mask) { return mask.cast(DType::I64).scan(ScalarOp::Add, 0); }

/// The positions of a Bool vector's true elements, whose number becomes `count`.
Tensor truePositions(Call& call, const Tensor& mask, const Expr& count) {
  call.measure(mask.cast(DType::I64).reduce(ScalarOp::Add, {0}), count);
  return placesOfTrue(mask, count);
}

Tensor nonzero(Call& call) {
  const Tensor x = call.tensor("self");
  const Expr count = call.sizes().at(0);
  Tensor rest = truePositions(call, x.cast(DType::Bool).flatten(), count).unsqueeze(1);
  Tensor result = x.with(call.builder().undefined(DType::I64, call.sizes()));
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    const Tensor size = x.index(x.size(axis), {});
    const Tensor coordinate = axis == 0 ? rest : map(ScalarOp::Rem, {rest, size});
    result = result.insert(coordinate, {Expr::variable(0, count), axis});
    rest = rest / size;
  }
  return result;
}

Tensor maskedSelect(Call& call) {
  const Tensor x = call.tensor("self");
  const Tensor mask = call.tensor("mask");
  if (mask.dtype() != DType::Bool) refuse("the mask must be a bool tensor");
  const Shape sizes = broadcastSizes(x.sizes(), mask.sizes());
  return take(x.broadcast(sizes).flatten(), 0,
              truePositions(call, mask.broadcast(sizes).flatten(), call.sizes().at(0)));
}

/// The stable order of a matrix's rows: a loop sorts them by each column, from the last.
Tensor orderOfRows(const Tensor& rows) {
  if (rows.size(1) == 1) return sortedOrder(rows.flatten().widen(), 0, false);
  GraphBuilder& builder = rows.builder();
  const int orderCell = kMostCells + static_cast<int>(builder.graph().nodes.size()) * 2;
  const int columnCell = orderCell + 1;
  const Tensor unsorted = rows.index(Expr::variable(0, rows.size(0)), {rows.size(0)});
  const Tensor last = rows.index(rows.size(1) - 1, {});
  builder.assign(orderCell, unsorted.value());
  builder.assign(columnCell, last.value());
  builder.begin(lessEqual(0, last).value());
  const Tensor order = rows.with(builder.read(orderCell, unsorted.value()->type));
  const Tensor column = rows.with(builder.read(columnCell, last.value()->type));
  const Tensor keys = read(rows, locate(rows, {order, column})).widen();
  builder.assign(orderCell, take(order, 0, sortedOrder(keys, 0, false)).value());
  builder.assign(columnCell, (column - 1).value());
  builder.end(less(0, column).value());
  return rows.with(builder.read(orderCell, unsorted.value()->type));
}

/// The distinct elements or slices, the place of each given one among them, and their counts.
Results distinct(Call& call, bool sorts) {
  call.ignore({"sorted", "return_inverse", "return_counts"});  // the declared results say
  const bool sliced = call.has("dim");
  const Tensor x = sliced ? call.tensor("self") : call.tensor("self").flatten();
  const int axis = sliced ? call.axis("dim", x.rank()) : 0;
  const Tensor slices = x.moveAxis(axis, 0);
  const Expr& length = slices.size(0);
  const Expr width = product({slices.sizes().begin() + 1, slices.sizes().end()});
  const Tensor rows = slices.reshape({length, width});
  const Tensor at = x.index(Expr::variable(0, length), {length});
  const Tensor order = sorts ? orderOfRows(rows) : at;

  const Tensor ordered = take(rows, 0, order).widen();
  const Tensor differs = notEqual(ordered, take(ordered, 0, at - 1)).reduce(ScalarOp::Max, {1});
  const Tensor startsRun = differs | equal(at, 0);
  const Expr count = call.sizes().at(axis);
  const Tensor starts = truePositions(call, startsRun, count);
  const Tensor places = write(at, locateSlices(at, 0, order), countUpTo(startsRun) - 1, {});
  const Tensor next = starts.positions(0) + 1;
  const Tensor ends =
      select(less(next, x.index(count, {})), take(starts, 0, next), x.index(length, {}));

  return {take(slices, 0, take(order, 0, starts)).moveAxis(0, axis), places.reshape(call.sizes(1)),
          ends - starts};
}

/// Fails the call unless no element of the integer vector is negative.
Tensor naturalNumbers(Call& call, Call::Name name) {
  const Tensor given = call.tensor(name);
  if (!isInteger(given.dtype()) || given.rank() != 1) refuse(name, " must be a vector of integers");
  const Tensor numbers = given.cast(DType::I64);
  call.assertAtRunTime(lessEqual(0, numbers.reduce(ScalarOp::Min, {0})), "a negative number");
  return numbers;
}

Tensor binCount(Call& call) {
  const Tensor bins = naturalNumbers(call, "self");
  const Tensor highest = maximum(bins.reduce(ScalarOp::Max, {0}), -1);
  call.measure(maximum(highest + 1, call.tensor("minlength", DType::I64)), call.sizes().at(0));
  const Tensor zeros = bins.with(call.builder().constant(0, call.dtype(), call.sizes()));
  const Tensor weights = call.has("weights") ? call.tensor("weights") : zeros.full(1, {});
  return write(zeros, locateSlices(zeros, 0, bins), weights, ScalarOp::Add);
}

/// Each position, as often as `repeats` says: the number of runs that have ended by each element.
Tensor repeatInterleave(Call& call) {
  call.ignore({"output_size"});
  const Tensor repeats = naturalNumbers(call, "repeats");
  const Expr total = call.sizes().at(0);
  call.measure(repeats.reduce(ScalarOp::Add, {0}), total);
  const Tensor none = repeats.full(0, {total + 1});
  const Tensor ends = repeats.scan(ScalarOp::Add, 0);
  return write(none, locateSlices(none, 0, ends), none.full(1, {}), ScalarOp::Add)
      .scan(ScalarOp::Add, 0)
      .slice(0, 0, total)
      .cast(call.dtype());
}

}  // namespace

Tensor placesOfTrue(const Tensor& mask, const Expr& count) {
  // One more place takes all the false ones.
  const Tensor places = select(mask, countUpTo(mask) - 1, mask.index(count, {}));
  const Tensor room = mask.with(mask.builder().undefined(DType::I64, {count + 1}));
  return write(room, locateSlices(room, 0, places), mask.positions(0), std::nullopt)
      .slice(0, 0, count);
}

void addSelections(OperatorTable& table) {
  table.add("nonzero", nonzero);
  table.add("masked_select", maskedSelect);
  table.add("_unique _unique2 unique_dim", [](Call& call) { return distinct(call, true); });
  table.add("unique_consecutive unique_dim_consecutive",
            [](Call& call) { return distinct(call, false); });
  table.add("bincount", binCount);
  table.add("repeat_interleave.Tensor", repeatInterleave);
}

}  // namespace ferrule::ops
